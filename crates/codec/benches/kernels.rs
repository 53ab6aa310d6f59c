//! One core's rate through each kernel, on a band that fits the cache: `cargo bench -p narrowcast-codec`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use half::bf16;
use narrowcast_codec::{Element, Encoding, Format, Kernels, Rows, ScaleRule, Stored};

const ROWS: usize = 128;
const COLUMNS: usize = 4096;

fn report(kernels: Kernels, name: &str, mut work: impl FnMut()) {
    let start = Instant::now();
    let mut runs = 0;
    while start.elapsed() < Duration::from_millis(300) {
        work();
        runs += 1;
    }
    let rate = (runs * ROWS * COLUMNS) as f64 / start.elapsed().as_secs_f64() / 1e9;
    println!("{:<9} {name:<19} {rate:5.2} G values/s", kernels.name());
}

fn main() {
    let noise = |index: usize| (index.wrapping_mul(2_654_435_761) % 65_521) as f32 / 65_521.0 - 0.5;
    let mut values: Vec<f32> = (0..ROWS * COLUMNS).map(|index| noise(index).powi(3)).collect();
    let bytes: Vec<u8> = values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
    for kernels in Kernels::available() {
        for format in Format::written() {
            let mut codes = vec![0; format.code_bytes(ROWS, COLUMNS)];
            let mut scales = vec![0; format.encoded_scale_bytes(ROWS, COLUMNS)];
            let rows = Rows { element: Element::Bf16, columns: COLUMNS, bytes: &bytes };
            report(kernels, &format!("encode {format}"), || {
                black_box(kernels.encode(format, ScaleRule::LeastError, rows, &mut codes, &mut scales)).ok();
            });
            let ones = vec![1.0; format.scale_shape(ROWS, COLUMNS).iter().product()];
            let encoding = Encoding::Quantized { format, scales: &ones };
            let stored = Stored { encoding, rows: 0..ROWS, columns: COLUMNS, bytes: &codes };
            report(kernels, &format!("decode {format}"), || stored.decode(kernels, 0..ROWS, &mut values));
        }
        let mut narrowed = vec![0; bytes.len()];
        report(kernels, "narrow to bf16", || _ = black_box(kernels.narrow(Element::Bf16, &values, &mut narrowed)));
    }
}
