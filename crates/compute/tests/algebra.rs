//! The operations of calibration, against their definitions in f64.

use narrowcast_codec::{E2M1, E4M3, Format, Kernels, MX_GROUP, ScaleRule};
use narrowcast_compute::{Backend, Cpu, GptqProblem, Matrix};

fn noise(cpu: &Cpu, rows: usize, columns: usize) -> Matrix<Cpu> {
    let mut state = (rows * columns) as u64;
    let values = (0..rows * columns).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (f32::from((state >> 48) as u16) - f32::from((state >> 32) as u16)) / 32768.0
    });
    cpu.upload(values.collect(), columns).unwrap()
}

fn at(matrix: &Matrix<Cpu>, row: usize, column: usize) -> f64 {
    matrix.buffer[row * matrix.columns + column].into()
}

/// A damped Hessian of few tokens, which is far from diagonal, and its factor.
fn hessian_and_factor(cpu: &Cpu, size: usize) -> (Matrix<Cpu>, Matrix<Cpu>) {
    let mut hessian = cpu.zeros(size, size).unwrap();
    cpu.gram(&mut hessian, noise(cpu, 90, size).view()).unwrap();
    cpu.mirror(&mut hessian).unwrap();
    cpu.add_diagonal(&mut hessian, &vec![5.0; size]).unwrap();
    let mut factor = cpu.splice(&[hessian.view()]).unwrap();
    assert!(cpu.factor(&mut factor).unwrap());
    (hessian, factor)
}

#[test]
fn gram_factor_and_solve_hold_across_tiles() {
    let cpu = Cpu::new(Kernels::best());
    let size = 421;
    let (hessian, factor) = hessian_and_factor(&cpu, size);
    let inputs = noise(&cpu, 90, size);
    let mut solved = noise(&cpu, size, 401);
    cpu.solve(factor.view(), &mut solved).unwrap();
    let mut residual = noise(&cpu, size, 401);
    cpu.cross(&mut residual, hessian.view(), solved.view(), -1.0).unwrap();
    assert!(cpu.peak(residual.view()).unwrap() < 1e-3);
    for (row, column) in (0..size).flat_map(|row| (row % 7..size).step_by(7).map(move |column| (row, column))) {
        let product =
            |of: &Matrix<Cpu>| (0..of.rows).map(|inner| at(of, inner, row) * at(of, inner, column)).sum::<f64>();
        let damping = if row == column { 5.0 } else { 0.0 };
        assert!((product(&inputs) + damping - at(&hessian, row, column)).abs() < 1e-3);
        assert!((product(&factor) - at(&hessian, row, column)).abs() < 1e-3);
    }
    let mut indefinite = hessian;
    cpu.add_diagonal(&mut indefinite, &vec![-6.0; size]).unwrap();
    assert!(!cpu.factor(&mut indefinite).unwrap());
}

#[test]
fn gptq_matches_the_paper_and_sweeps_lower_its_loss() {
    let cpu = Cpu::new(Kernels::best());
    let size = 160;
    let outputs = 150;
    let (hessian, factor) = hessian_and_factor(&cpu, size);
    let target = noise(&cpu, size, outputs);
    let scales = cpu.choose_scales(target.view(), &vec![1.0; size], Format::Mxfp4, ScaleRule::PowerOfTwo).unwrap();
    let groups = Vec::from_iter((0..size).map(|input| input / MX_GROUP));
    let quantize = |sweeps| {
        let problem = GptqProblem {
            target: target.view(),
            hessian: hessian.view(),
            factor: factor.view(),
            format: Format::Mxfp4,
            scales: scales.view(),
            groups: &groups,
            sweeps,
        };
        cpu.gptq(&problem).unwrap()
    };
    let plain = quantize(0);
    let swept = quantize(2);

    // The paper's own form: round an input, spread its error by the inverse Hessian, and eliminate it from that.
    let mut inverse = cpu.zeros(size, size).unwrap();
    cpu.add_diagonal(&mut inverse, &vec![1.0; size]).unwrap();
    cpu.solve(factor.view(), &mut inverse).unwrap();
    let widen = |matrix: &Matrix<Cpu>| Vec::from_iter(matrix.buffer.iter().copied().map(f64::from));
    let mut inverse = widen(&inverse);
    let mut weights = widen(&target);
    let mut unequal = 0;
    for input in (0..size).rev() {
        let shares =
            Vec::from_iter((0..input).map(|other| inverse[input * size + other] / inverse[input * size + input]));
        for output in 0..outputs {
            let weight = weights[input * outputs + output];
            let scale = at(&scales, input / MX_GROUP, output);
            let rounded = f64::from(E2M1.value(E2M1.code((weight / scale) as f32))) * scale;
            unequal += usize::from((rounded - at(&plain, input, output)).abs() > 1e-4);
            for (other, share) in shares.iter().enumerate() {
                weights[other * outputs + output] -= share * (weight - at(&plain, input, output));
            }
        }
        for (row, column) in (0..input).flat_map(|row| (0..input).map(move |column| (row, column))) {
            inverse[row * size + column] -= shares[row] * inverse[input * size + column];
        }
    }
    assert!(unequal <= 2, "{unequal} values differ, beyond what near ties explain");

    let loss = |rounded: &Matrix<Cpu>| {
        let weighted_error = |row, output| {
            (0..size)
                .map(|input| at(&factor, row, input) * (at(rounded, input, output) - at(&target, input, output)))
                .sum::<f64>()
        };
        (0..size * outputs).map(|place| weighted_error(place / outputs, place % outputs).powi(2)).sum::<f64>()
    };
    assert!(loss(&swept) < 0.99 * loss(&plain));
}

#[test]
fn the_branchless_rounding_is_the_codecs() {
    for value in (0..=0xFFFF_u32).map(|bits| f32::from_bits(bits << 16)).filter(|value| value.is_finite()) {
        for format in [E2M1, E4M3] {
            let nearest = format.nearest(value);
            assert_eq!([nearest, format.value(format.exact_code(nearest))], [format.value(format.code(value)); 2]);
        }
    }
}
