//! The kernels against the published vectors, and every instruction set against the scalar one.

use half::{bf16, f16};
use narrowcast_codec::{
    E2M1, E4M3, Element, Encoding, Format, Grid, Kernels, Loss, NonFinite, Rows, STRIP_ROWS, ScaleRule, ScaleSearch,
    Stored, e8m0_value, largest_nvfp4_scale, nvfp4_divisor,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::SafeTensors;

const ELEMENTS: [Element; 3] = [Element::Bf16, Element::F16, Element::F32];
const RULES: [ScaleRule; 3] = [ScaleRule::PowerOfTwo, ScaleRule::Float, ScaleRule::LeastError];

/// Made by PyTorch and compressed-tensors.
fn vector(name: &str) -> &'static [u8] {
    let file = SafeTensors::deserialize(include_bytes!("../../../formats/vectors/codecs.safetensors")).unwrap();
    file.tensor(name).unwrap().data()
}

fn floats(element: Element, bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(element.size()).map(|bytes| element.read(bytes)).collect()
}

fn bytes_of(element: Element, values: &[f32]) -> Vec<u8> {
    let one = |&value: &f32| match element {
        Element::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        Element::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Element::F32 => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(one).collect()
}

#[derive(Debug, PartialEq)]
struct Encoded {
    codes: Vec<u8>,
    scales: Vec<u8>,
    loss: Loss,
}

/// Encodes on every instruction set, and requires them all to agree.
fn encode(
    format: Format,
    rule: ScaleRule,
    element: Element,
    columns: usize,
    bytes: &[u8],
) -> Result<Encoded, NonFinite> {
    let rows = bytes.len() / element.size() / columns;
    let mut results = Kernels::available().into_iter().map(|kernels| {
        let mut codes = vec![0xAA; format.code_bytes(rows, columns)];
        let mut scales = vec![0xAA; format.encoded_scale_bytes(rows, columns)];
        let loss = kernels.encode(format, rule, Rows { element, columns, bytes }, &mut codes, &mut scales);
        (kernels, loss.map(|loss| Encoded { codes, scales, loss }))
    });
    let (_, scalar) = results.next().unwrap();
    results.for_each(|(kernels, result)| assert!(result == scalar, "{} differs for {format:?}", kernels.name()));
    scalar
}

fn scales_of(format: Format, encoded: &Encoded) -> Vec<f32> {
    format.encoded_scale_type().read_all(&encoded.scales)
}

fn decode(format: Format, columns: usize, encoded: &Encoded) -> Vec<f32> {
    let rows = encoded.codes.len() / format.code_bytes(1, columns);
    let encoding = Encoding::Quantized { format, scales: &scales_of(format, encoded) };
    let stored = Stored { encoding, rows: 0..rows, columns, bytes: &encoded.codes };
    let mut results = Kernels::available().into_iter().map(|kernels| {
        let mut values = vec![0.0; rows * columns];
        stored.decode(kernels, 0..rows, &mut values);
        values
    });
    let scalar = results.next().unwrap();
    assert!(results.all(|values| values == scalar));
    scalar
}

/// Every other test goes through [`Kernels::available`], so a set that is missing there would go untested.
#[test]
fn every_instruction_set_of_this_cpu_is_available_and_the_widest_is_used() {
    let mut expected = vec!["scalar", "portable"];
    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let has = |flags: &[&str]| flags.iter().all(|flag| cpu.split_whitespace().any(|found| found == *flag));
        expected.extend(has(&["avx2", "f16c"]).then_some("avx2"));
        expected.extend(has(&["avx512f", "avx512bw", "avx512vl"]).then_some("avx512"));
    }
    let names: Vec<_> = Kernels::available().into_iter().map(Kernels::name).collect();
    assert_eq!(names, expected);
    assert_eq!(Some(&Kernels::best().name()), expected.last());
    if let Ok(required) = std::env::var("NARROWCAST_REQUIRE_KERNELS") {
        assert!(required.split(',').all(|name| names.contains(&name)), "this CPU has only {names:?}");
    }
}

#[test]
fn every_written_format_has_a_name_of_its_own_and_can_be_encoded_in_strips() {
    for format in Format::written() {
        assert_eq!(Format::named(&format.to_string()), Some(format));
        assert!(STRIP_ROWS.is_multiple_of(format.group_shape(1)[0]), "{format}");
    }
}

/// The codes are those of compressed-tensors' `pack-quantized`: the value plus 8.
#[test]
fn an_integer_grid_rounds_ties_to_even_and_saturates() {
    let grid = Grid::Integer { bits: 4 };
    for (value, nearest, code) in [(-9.0, -8.0, 0), (-0.5, 0.0, 8), (1.5, 2.0, 10), (2.5, 2.0, 10), (7.5, 7.0, 15)] {
        assert_eq!(grid.nearest(value), nearest);
        assert_eq!(grid.exact_code(nearest), code);
        assert_eq!(grid.value(code), nearest);
    }
}

#[test]
fn every_code_has_its_specified_value() {
    for (code, expected) in floats(Element::F32, vector("e4m3_values")).into_iter().enumerate() {
        let found = E4M3.value(code as u8);
        assert!(found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()), "code {code}");
        assert!(
            Kernels::available()
                .iter()
                .all(|kernels| kernels.check_codes(Format::Fp8Block, &[code as u8; 70]).is_err() == expected.is_nan())
        );
    }
    for (code, expected) in [0.0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0].into_iter().enumerate() {
        assert_eq!(
            [E2M1.value(code as u8), E2M1.value(code as u8 | 8)].map(f32::to_bits),
            [expected, -expected].map(f32::to_bits)
        );
    }
    assert!(
        (0..255).all(|byte| f64::from(e8m0_value(byte)) == 2f64.powi(i32::from(byte) - 127))
            && e8m0_value(255).is_nan()
    );
}

#[test]
fn all_65536_bf16_inputs_agree_with_pytorch_where_it_is_finite() {
    let mut values = Vec::new();
    let mut expected = Vec::new();
    for (bits, &code) in vector("bf16_to_e4m3").iter().enumerate() {
        let value = bf16::from_bits(bits as u16).to_f32();
        if value.is_finite() {
            let saturated = if code & 0x7F == 0x7F { code - 1 } else { code };
            assert_eq!(E4M3.code(value), saturated, "{value}");
        }
        if value.abs() <= 448.0 {
            // The 448 makes the row's scale 1.
            values.extend([value, 448.0]);
            expected.extend([code, 0x7E]);
        }
    }
    let bytes = bytes_of(Element::Bf16, &values);
    assert!(
        encode(Format::Fp8Channel, ScaleRule::Float, Element::Bf16, values.len(), &bytes).unwrap().codes == expected
    );
}

#[test]
fn matrices_encode_as_pytorch_and_compressed_tensors_do() {
    let cases = [
        ("matrix", "fp8-block.pow2", Format::Fp8Block, ScaleRule::PowerOfTwo),
        ("matrix", "fp8-block.float", Format::Fp8Block, ScaleRule::Float),
        ("matrix", "fp8-channel.float", Format::Fp8Channel, ScaleRule::Float),
        ("matrix", "mxfp4", Format::Mxfp4, ScaleRule::PowerOfTwo),
        ("edges", "mxfp4", Format::Mxfp4, ScaleRule::PowerOfTwo),
    ];
    for (input, name, format, rule) in cases {
        let columns = if input == "edges" { 32 } else { 160 };
        let encoded = encode(format, rule, Element::Bf16, columns, vector(input)).unwrap();
        assert!(encoded.scales == vector(&format!("{input}.{name}.scales")), "{input} {name}");
        assert!(encoded.codes == vector(&format!("{input}.{name}.codes")), "{input} {name}");
        if input == "edges" {
            assert_eq!(decode(format, columns, &encoded), floats(Element::F32, vector("edges.mxfp4.values")));
        }
    }
}

#[test]
fn nvfp4_and_int4_encode_as_the_search_does_in_pytorch_and_decode_as_compressed_tensors_does() {
    for format in [Format::Nvfp4, Format::Int4Group32] {
        let expected = |part: &str| vector(&format!("matrix.{format}.{part}"));
        let mut encoded = encode(format, ScaleRule::LeastError, Element::Bf16, 160, vector("matrix")).unwrap();
        assert!(decode(format, 160, &encoded) == floats(Element::F32, expected("values")), "{format}");
        if format == Format::Nvfp4 {
            let divisor =
                nvfp4_divisor(largest_nvfp4_scale(Kernels::best().peak(Element::Bf16, vector("matrix")).unwrap()));
            assert_eq!([divisor], floats(Element::F32, expected("divisor"))[..]);
            encoded.scales = Kernels::best().fit_nvfp4(divisor, &encoded.scales, &mut encoded.codes);
        } else {
            // FP4 has two codes for zero, so only these are compared byte for byte.
            assert!(encoded.codes == expected("codes"));
        }
        assert!(encoded.scales == expected("scales"), "{format}");
    }
}

#[test]
fn a_group_too_small_for_a_normal_nvfp4_scale_is_rounded_again_under_the_smallest() {
    // Under a divisor of 1, the second group needs a scale of 2^-8, and the third has none.
    let values = [[6.0 * 448.0; 16], [6.0 / 256.0; 16], [0.0; 16]].concat();
    let bytes = bytes_of(Element::F32, &values);
    let mut encoded = encode(Format::Nvfp4, ScaleRule::Float, Element::F32, 48, &bytes).unwrap();
    assert_eq!(Kernels::best().fit_nvfp4(nvfp4_divisor(448.0), &encoded.scales, &mut encoded.codes), [0x7E, 8, 8]);
    assert_eq!(encoded.codes, [[0x77; 8], [0x33; 8], [0; 8]].concat());
}

#[test]
fn every_int4_scale_is_exact_in_both_serving_types() {
    let search = ScaleSearch::of(Format::Int4Group32).unwrap();
    for peak in (0..=f16::MAX.to_bits()).map(|bits| f16::from_bits(bits).to_f32()) {
        let scale = search.candidate(peak, 7.0);
        assert!(
            scale > 0.0 && f16::from_f32(scale).to_f32() == scale && bf16::from_f32(scale).to_f32() == scale,
            "{peak}"
        );
    }
}

#[test]
fn zero_and_subnormal_blocks_get_a_sound_scale_and_come_back_as_zeros() {
    for (format, rule) in Format::ALL.iter().copied().flat_map(|format| RULES.map(|rule| (format, rule))) {
        for value in [0.0, -0.0, 1e-41] {
            let encoded = encode(format, rule, Element::F32, 256, &bytes_of(Element::F32, &[value; 512])).unwrap();
            assert!(decode(format, 256, &encoded).iter().all(|&value| value == 0.0));
            let is_sound = |&scale: &f32| scale.is_normal() || (format == Format::Mxfp4 && scale == e8m0_value(0));
            assert!(scales_of(format, &encoded).iter().all(is_sound));
        }
    }
}

#[test]
fn the_top_of_the_range_saturates() {
    for (format, rule) in Format::ALL.iter().copied().flat_map(|format| RULES.map(|rule| (format, rule))) {
        for top in [f32::MAX, bf16::MAX.to_f32(), 449.0, 7.9] {
            let encoded =
                encode(format, rule, Element::F32, 256, &bytes_of(Element::F32, &[top, -top].repeat(128))).unwrap();
            let close = |value: &f32| value.is_finite() && (value.abs() / top - 1.0).abs() <= 0.25;
            assert!(decode(format, 256, &encoded).iter().all(close), "{format:?} {rule:?} {top}");
            assert!(encoded.loss.relative_error() <= 0.25);
        }
    }
}

#[test]
fn a_nan_or_infinity_is_found_wherever_it_is() {
    for (element, format) in
        ELEMENTS.into_iter().flat_map(|element| Format::ALL.iter().map(move |&format| (element, format)))
    {
        let columns = 67usize.next_multiple_of(format.column_multiple());
        for place in 0..2 * columns {
            let mut values = vec![1.0; 2 * columns];
            values[place] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][place % 3];
            let bytes = bytes_of(element, &values);
            assert_eq!(encode(format, ScaleRule::Float, element, columns, &bytes), Err(NonFinite));
            assert!(Kernels::available().iter().all(|kernels| kernels.check_finite(element, &bytes).is_err()));
        }
    }
}

fn finite_bits() -> impl Strategy<Value = f32> {
    any::<u32>().prop_map(f32::from_bits).prop_map(|value| if value.is_finite() { value } else { 0.0 })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_shape_agrees_across_instruction_sets_and_reports_its_true_loss(
        (format, element, rule) in (0..Format::ALL.len(), 0..3usize, 0..3usize).prop_map(|(f, e, r)| (Format::ALL[f], ELEMENTS[e], RULES[r])),
        rows in 1..140usize,
        columns in 1..200usize,
        pool in prop::collection::vec(-2.0f32..2.0, 1..500),
    ) {
        let columns = columns.next_multiple_of(format.column_multiple());
        let values: Vec<_> = pool.iter().map(|value| value.powi(5)).cycle().take(rows * columns).collect();
        // One byte in, since tensors in a file need not be aligned.
        let bytes = [&[0], &bytes_of(element, &values)[..]].concat();
        let encoded = encode(format, rule, element, columns, &bytes[1..]).unwrap();

        let pairs = || floats(element, &bytes[1..]).into_iter().zip(decode(format, columns, &encoded));
        let error: f64 = pairs().map(|(value, rounded)| f64::from(value - rounded).powi(2)).sum();
        let energy: f64 = pairs().map(|(value, _)| f64::from(value).powi(2)).sum();
        prop_assert!((encoded.loss.relative_error() - (error / energy.max(1e-300)).sqrt()).abs() < 1e-5);
        if rule == ScaleRule::PowerOfTwo && ScaleSearch::of(format).is_none() {
            prop_assert_eq!(encoded.loss.changed, pairs().filter(|(value, rounded)| value != rounded).count() as u64);
        }
    }

    #[test]
    fn any_finite_bits_decode_to_finite_values(values in prop::collection::vec(finite_bits(), 256), rule in 0..3usize) {
        for &format in Format::ALL {
            let encoded = encode(format, RULES[rule], Element::F32, 256, &bytes_of(Element::F32, &values)).unwrap();
            prop_assert!(decode(format, 256, &encoded).iter().all(|value| value.is_finite()));
            prop_assert!(encoded.loss.relative_error().is_finite());
        }
    }

    #[test]
    fn values_on_the_mxfp4_grid_come_back_unchanged(codes in prop::collection::vec(0..16u8, 32), exponent in 2..250u8) {
        let values: Vec<_> = codes.iter().map(|&code| E2M1.value(code) * e8m0_value(exponent)).collect();
        let encoded = encode(Format::Mxfp4, ScaleRule::PowerOfTwo, Element::Bf16, 32, &bytes_of(Element::Bf16, &values)).unwrap();
        prop_assert_eq!(decode(Format::Mxfp4, 32, &encoded), values);
    }

    #[test]
    fn narrowing_rounds_as_the_half_crate_does(values in prop::collection::vec(finite_bits(), 1..1500)) {
        let expected: Vec<_> = values.iter().map(|value| value.clamp(bf16::MIN.to_f32(), bf16::MAX.to_f32())).collect();
        for kernels in Kernels::available() {
            let mut bytes = vec![0; 2 * values.len()];
            kernels.narrow(Element::Bf16, &values, &mut bytes);
            prop_assert_eq!(&bytes, &bytes_of(Element::Bf16, &expected));
        }
    }
}
