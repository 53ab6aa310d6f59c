//! How fast the CPU backend multiplies, at each precision, on the shapes that a calibration spends its time on.

use std::time::Instant;

use narrowcast_codec::{Element, Encoding, Kernels, Stored};
use narrowcast_compute::{Backend, Cpu, Error, Precision, Product, WeightOperand};

const TOKENS: usize = 2048;
const REPEATS: usize = 100;

fn main() -> Result<(), Error> {
    for precision in [Precision::Mixed, Precision::F32] {
        let cpu = Cpu::new(Kernels::best()).with_precision(precision);
        for [outputs, inputs] in [[512, 1024], [1024, 512], [1536, 576], [576, 1536]] {
            let noise = |count: usize| Vec::from_iter((0..count).map(|index| (index as f32).sin()));
            let input = cpu.upload(noise(TOKENS * inputs), inputs)?;
            let values = noise(outputs * inputs);
            let bytes = bytemuck::cast_slice(&values);
            let weight = cpu.stage(&Stored {
                encoding: Encoding::Plain(Element::F32),
                rows: 0..outputs,
                columns: inputs,
                bytes,
            })?;
            let product =
                [Product { tokens: 0..TOKENS, weight: WeightOperand::Staged(&weight), column: 0, bias: None }];
            let mut output = cpu.zeros(TOKENS, outputs)?;
            let mut hessian = cpu.zeros(inputs, inputs)?;

            let linear = rate(2 * TOKENS * inputs * outputs, || cpu.linear(input.view(), &product, &mut output))?;
            let gram = rate(TOKENS * inputs * inputs, || cpu.gram(&mut hessian, input.view(), 1))?;
            println!("{precision:?} {outputs} x {inputs}: {linear:.0} GFLOP/s in a product, {gram:.0} in a Hessian");
        }
    }
    Ok(())
}

fn rate(operations: usize, mut work: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    let started = Instant::now();
    (0..REPEATS).try_for_each(|_| work())?;
    Ok((REPEATS * operations) as f64 / started.elapsed().as_secs_f64() / 1e9)
}
