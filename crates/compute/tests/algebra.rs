//! The operations of calibration, against their definitions in f64.

use narrowcast_codec::{E2M1, E4M3, Element, Encoding, Format, Kernels, MX_GROUP, Rounding, ScaleRule, Stored};
use narrowcast_compute::{Backend, Cpu, GptqProblem, Matrix, Precision, Product, WeightOperand};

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

fn plus_diagonal(cpu: &Cpu, square: &Matrix<Cpu>, value: f32) -> Matrix<Cpu> {
    cpu.reorder(square.view(), &Vec::from_iter(0..square.rows), &vec![value; square.rows]).unwrap()
}

/// A damped Hessian of few tokens, which is far from diagonal, and its factor.
fn hessian_and_factor(cpu: &Cpu, size: usize) -> (Matrix<Cpu>, Matrix<Cpu>) {
    let mut hessian = cpu.zeros(size, size).unwrap();
    cpu.gram(&mut hessian, noise(cpu, 90, size).view(), 1).unwrap();
    cpu.mirror(&mut hessian).unwrap();
    let hessian = plus_diagonal(cpu, &hessian, 5.0);
    let mut factor = cpu.splice(&[hessian.view()]).unwrap();
    cpu.factor(&mut factor).unwrap();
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
    cpu.cross(&mut residual, [hessian.view(), solved.view()], 1, -1.0).unwrap();
    assert!(residual.buffer.iter().all(|value| value.abs() < 1e-3));
    for (row, column) in (0..size).flat_map(|row| (row % 7..size).step_by(7).map(move |column| (row, column))) {
        let product =
            |of: &Matrix<Cpu>| (0..of.rows).map(|inner| at(of, inner, row) * at(of, inner, column)).sum::<f64>();
        let damping = if row == column { 5.0 } else { 0.0 };
        assert!((product(&inputs) + damping - at(&hessian, row, column)).abs() < 1e-3);
        assert!((product(&factor) - at(&hessian, row, column)).abs() < 1e-3);
    }
    let mut indefinite = plus_diagonal(&cpu, &hessian, -6.0);
    cpu.factor(&mut indefinite).unwrap();
    assert!(at(&indefinite, 0, 0).is_nan());
}

#[test]
fn gptq_matches_the_paper_and_sweeps_lower_its_loss() {
    let cpu = Cpu::new(Kernels::best());
    let size = 160;
    let outputs = 150;
    let (hessian, factor) = hessian_and_factor(&cpu, size);
    let target = noise(&cpu, size, outputs);
    let rounding = Rounding { format: Format::Mxfp4, rule: ScaleRule::PowerOfTwo };
    let scales = cpu.choose_scales(target.view(), 1, &vec![1.0; size], rounding).unwrap();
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
    let mut inverse = plus_diagonal(&cpu, &cpu.zeros(size, size).unwrap(), 1.0);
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

/// Values that BF16 holds exactly leave only the rounding of f32 sums, so any misplaced one shows.
#[test]
fn products_of_either_precision_hold_at_every_edge() {
    for precision in [Precision::Mixed, Precision::F32] {
        let cpu = Cpu::new(Kernels::best()).with_precision(precision);
        let narrow = |rows, columns| {
            let values =
                noise(&cpu, rows, columns).buffer.iter().map(|&value| half::bf16::from_f32(value).to_f32()).collect();
            cpu.upload(values, columns).unwrap()
        };
        for [rows, depth, columns] in [[1, 1, 1], [7, 33, 17], [9, 1027, 49], [400, 30, 197], [1030, 16, 32]] {
            let left = narrow(rows, depth);
            let right = narrow(columns, depth);
            let assert_is = |found: &Matrix<Cpu>, right: &Matrix<Cpu>, factor: f64| {
                for (row, column) in (0..rows).flat_map(|row| (0..right.rows).map(move |column| (row, column))) {
                    let expected: f64 = (0..depth).map(|inner| at(&left, row, inner) * at(right, column, inner)).sum();
                    assert!(
                        (at(found, row, column) - factor * expected).abs() < 1e-5 * depth as f64,
                        "{rows} x {depth} x {columns}"
                    );
                }
            };
            let bytes = bytemuck::cast_slice(&right.buffer);
            let stored = Stored { encoding: Encoding::Plain(Element::F32), rows: 0..columns, columns: depth, bytes };
            let staged = cpu.stage(&stored).unwrap();
            for weight in [WeightOperand::Staged(&staged), WeightOperand::Stored(stored)] {
                let mut output = noise(&cpu, rows, columns);
                cpu.linear(left.view(), &[Product { tokens: 0..rows, weight, column: 0, bias: None }], &mut output)
                    .unwrap();
                assert_is(&output, &right, 1.0);
            }

            let [left_columns, right_columns] = [&left, &right].map(|matrix| cpu.transpose(matrix.view(), 1).unwrap());
            let mut sums = cpu.zeros(rows, columns).unwrap();
            let mut gram = cpu.zeros(rows, rows).unwrap();
            for _ in 0..2 {
                cpu.cross(&mut sums, [left_columns.view(), right_columns.view()], 1, -0.25).unwrap();
                cpu.gram(&mut gram, left_columns.view(), 1).unwrap();
            }
            cpu.mirror(&mut gram).unwrap();
            assert_is(&sums, &right, -0.5);
            assert_is(&gram, &left, 2.0);
        }
    }
}
