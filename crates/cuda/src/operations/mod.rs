//! Each operation of the backend, as launches on one lane. Only index lists and per-row results cross to the host.

mod formats;
mod gptq;
mod linear;
mod mixers;

use narrowcast_codec::{Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{
    AttentionOperands, Axis, Backend, DeltaRuleOperands, DeviceMemory, Gate, GptqProblem, LogitSums, Matrix,
    Normalization, Product, Rotation, RouterOperands, Routes, View, positions,
};

use self::linear::{Encoded, Staged};
use crate::Gpu;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Buffer, Lane, Result};

const WARP: usize = 32;

fn span(view: View<Gpu>) -> DeviceView {
    DeviceView {
        address: view.buffer.address + 4 * view.offset as u64,
        stride: view.stride,
        rows: view.rows,
        columns: view.columns,
    }
}

/// Null for none.
fn address(view: Option<View<Gpu>>) -> u64 {
    view.map_or(0, |view| span(view).address)
}

fn transpose(lane: &mut Lane, to: DeviceView, from: DeviceView, lower_only: bool) -> Result<()> {
    lane.launch(c"transpose", to.rows.next_multiple_of(8) * to.columns.next_multiple_of(32), &[&to, &from, &lower_only])
}

impl Gpu {
    /// A new matrix, all of which `fill` writes.
    fn build(
        &self,
        rows: usize,
        columns: usize,
        fill: impl FnOnce(&mut Lane, DeviceView) -> Result<()>,
    ) -> Result<Matrix<Self>> {
        // It is made apart, so that it outlives the work on it even if that fails.
        let matrix = Matrix { buffer: self.run(|lane| lane.allocate(4 * rows * columns))?, rows, columns };
        self.change(&matrix, fill).map(|()| matrix)
    }

    fn change<T>(&self, matrix: &Matrix<Self>, work: impl FnOnce(&mut Lane, DeviceView) -> Result<T>) -> Result<T> {
        self.run(|lane| work(lane, span(matrix.view())))
    }

    /// For each row: its sum of squares, that of its difference from `other`, and its peak.
    fn row_sums(&self, from: View<Self>, other: View<Self>) -> Result<Vec<[f32; 3]>> {
        self.run(|lane| {
            let sums = lane.temporary_matrix(from.rows, 3)?;
            lane.launch(c"row_sums", WARP * from.rows, &[&sums, &span(from), &span(other)])?;
            lane.download(sums.address, from.rows)
        })
    }
}

impl Backend for Gpu {
    type Buffer = Buffer;
    type Staged = Staged;

    const BATCH_TOKENS: usize = 16_384;

    fn device_memory(&self) -> Option<DeviceMemory> {
        Some(self.room)
    }

    fn stage(&self, stored: &Stored) -> Result<Option<Staged>> {
        linear::stage(self, stored)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>> {
        self.build(rows, columns, Lane::clear)
    }

    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>> {
        Ok(Matrix {
            buffer: self.run(|lane| lane.upload(bytemuck::cast_slice(&values)))?,
            rows: values.len() / columns,
            columns,
        })
    }

    fn download(&self, from: View<Self>) -> Result<Vec<f32>> {
        let packed = (from.stride != from.columns).then(|| self.splice(&[from])).transpose()?;
        let from = span(packed.as_ref().map_or(from, Matrix::view));
        self.run(|lane| lane.download(from.address, from.values()))
    }

    fn decode(&self, stored: &Stored) -> Result<Matrix<Self>> {
        self.build(stored.rows.len(), stored.columns, |lane, to| {
            Encoded::send(lane, stored)?.decode(lane, to, stored.rows.start)
        })
    }

    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>> {
        self.build(parts[0].rows, parts.iter().map(|part| part.columns).sum(), |lane, mut rest| {
            for from in parts.iter().copied().map(span) {
                lane.launch(c"copy", from.values(), &[&rest, &from])?;
                rest = rest.columns(from.columns, rest.columns - from.columns);
            }
            Ok(())
        })
    }

    fn linear(&self, input: View<Self>, products: &[Product<Self>], output: &mut Matrix<Self>) -> Result<()> {
        self.change(output, |lane, to| linear::linear(self, lane, span(input), products, to))
    }

    fn round(&self, input: View<Self>, rounding: Rounding) -> Result<Matrix<Self>> {
        let group = rounding.group_length(input.columns);
        let is_fp4 = formats::is_fp4(rounding.format);
        let is_power_of_two = rounding.rule == ScaleRule::PowerOfTwo;
        self.build(input.rows, input.columns, |lane, to| {
            lane.launch(
                c"round_groups",
                WARP * to.rows * to.columns.div_ceil(group),
                &[&to, &span(input), &group, &is_fp4, &is_power_of_two],
            )
        })
    }

    fn normalize(&self, input: View<Self>, norm: &Normalization<Self>) -> Result<Matrix<Self>> {
        let weight = address(Some(norm.weight));
        let bias = address(norm.bias);
        let size = norm.weight.columns;
        self.build(input.rows, input.columns, |lane, to| {
            lane.launch(
                c"normalize",
                WARP * to.values() / size,
                &[&to, &span(input), &weight, &bias, &size, &norm.offset, &norm.epsilon],
            )
        })
    }

    fn rotate(&self, heads: &mut Matrix<Self>, sequences: &[usize], rotation: &Rotation) -> Result<()> {
        let Rotation { head_size, start, frequencies, magnitude, interleaved } = *rotation;
        self.change(heads, |lane, heads| {
            let positions = lane.send_indices(positions(sequences))?;
            let pairs = frequencies.len();
            let frequencies = lane.send(frequencies)?;
            lane.launch(
                c"rotate",
                heads.rows * pairs,
                &[&heads, &positions, &frequencies, &pairs, &head_size, &start, &interleaved, &magnitude],
            )
        })
    }

    fn attend(&self, sequences: &[usize], attention: &AttentionOperands<Self>) -> Result<Matrix<Self>> {
        let width = attention.values.columns / attention.kv_heads * attention.heads;
        self.build(attention.queries.rows, width, |lane, to| mixers::attend(self, lane, sequences, attention, to))
    }

    fn convolve(&self, input: View<Self>, sequences: &[usize], taps: View<Self>) -> Result<Matrix<Self>> {
        self.build(input.rows, input.columns, |lane, to| {
            let positions = lane.send_indices(positions(sequences))?;
            lane.launch(
                c"convolve",
                to.values(),
                &[&to, &span(input), &positions, &span(taps).address, &(taps.columns / to.columns)],
            )
        })
    }

    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>> {
        let width = rule.channels.columns - 2 * rule.key_heads * rule.key_size;
        self.build(rule.channels.rows, width, |lane, to| mixers::delta_rule(self, lane, sequences, rule, to))
    }

    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>> {
        let kind: usize = match kind {
            Gate::Silu => 0,
            Gate::GeluTanh => 1,
            Gate::Sigmoid => 2,
        };
        self.build(values.rows, values.columns, |lane, to| {
            lane.launch(c"gate", to.values(), &[&to, &span(gates), &span(values), &kind])
        })
    }

    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>> {
        self.build(pairs.rows, pairs.columns / 2, |lane, to| {
            lane.launch(c"clamped_gate", to.values(), &[&to, &span(pairs), &alpha, &limit])
        })
    }

    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<()> {
        self.change(values, |lane, to| lane.launch(c"scale", to.values(), &[&to, &factor, &cap.unwrap_or(0.0)]))
    }

    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Routes> {
        let RouterOperands { chosen, sigmoid, bias, groups: [groups, kept], renormalize, scale } = *router;
        self.run(|lane| {
            let slots = logits.rows * chosen;
            let experts = lane.temporary(4 * slots)?;
            let weights = lane.temporary(4 * slots)?;
            let room = lane.temporary(4 * logits.rows * (logits.columns + groups))?;
            lane.launch(
                c"route",
                logits.rows,
                &[
                    &experts,
                    &weights,
                    &room,
                    &span(logits),
                    &address(bias),
                    &chosen,
                    &sigmoid,
                    &groups,
                    &kept,
                    &renormalize,
                    &scale,
                ],
            )?;
            Ok(Routes { chosen, experts: lane.download(experts, slots)?, weights: lane.download(weights, slots)? })
        })
    }

    fn gather(&self, from: View<Self>, rows: &[usize]) -> Result<Matrix<Self>> {
        self.build(rows.len(), from.columns, |lane, to| {
            let rows = lane.send_indices(rows.iter().copied())?;
            lane.launch(c"gather", to.values(), &[&to, &span(from), &rows])
        })
    }

    fn scatter_add(&self, to: &mut Matrix<Self>, from: View<Self>, rows: &[usize], factors: &[f32]) -> Result<()> {
        let mut sources = Vec::from_iter(0..rows.len());
        sources.sort_by_key(|&source| rows[source]);
        let firsts =
            Vec::from_iter((0..rows.len()).filter(|&at| at == 0 || rows[sources[at]] != rows[sources[at - 1]]));
        self.change(to, |lane, to| {
            let targets = lane.send_indices(firsts.iter().map(|&at| rows[sources[at]]))?;
            let starts = lane.send_indices(firsts.iter().copied().chain([rows.len()]))?;
            let sources = lane.send_indices(sources)?;
            let factors = lane.send(factors)?;
            lane.launch(
                c"scatter_add",
                firsts.len() * to.columns,
                &[&to, &span(from), &targets, &starts, &sources, &factors],
            )
        })
    }

    fn distances(&self, reference: View<Self>, other: View<Self>) -> Result<Vec<f32>> {
        let relative = |[squares, error, _]: [f32; 3]| if error == 0.0 { 0.0 } else { (error / squares).sqrt() };
        Ok(self.row_sums(reference, other)?.into_iter().map(relative).collect())
    }

    fn compare_logits(
        &self,
        [source, candidate]: [View<Self>; 2],
        targets: &[Option<usize>],
    ) -> Result<Vec<LogitSums>> {
        let rows: Vec<[f32; 9]> = self.run(|lane| {
            let sums = lane.temporary_matrix(targets.len(), 9)?;
            let targets = lane.send_indices(targets.iter().map(|target| target.unwrap_or(usize::MAX)))?;
            lane.launch(c"compare_logits", WARP * sums.rows, &[&sums, &span(source), &span(candidate), &targets])?;
            lane.download(sums.address, sums.rows)
        })?;
        let sums = |row: [f32; 9]| {
            let [peak, best, mass, target] = [0, 2, 4, 6].map(|at| [row[at], row[at + 1]]);
            LogitSums {
                peak,
                best: best.map(|column| column as usize),
                mass: mass.map(f64::from),
                gap: row[8].into(),
                target,
            }
        };
        Ok(rows.into_iter().map(sums).collect())
    }

    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<()> {
        self.change(to, |lane, to| {
            lane.launch(c"copy", span(from).values(), &[&to.rows(first..first + from.rows), &span(from)])
        })
    }

    fn transpose(&self, from: View<Self>) -> Result<Matrix<Self>> {
        self.build(from.columns, from.rows, |lane, to| transpose(lane, to, span(from), false))
    }

    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<()> {
        self.change(matrix, |lane, to| {
            let factors = lane.send(factors)?;
            lane.launch(c"rescale", to.values(), &[&to, &factors, &(axis == Axis::Rows)])
        })
    }

    fn squares(&self, from: View<Self>, axis: Axis) -> Result<Vec<f32>> {
        const RUN: usize = 128;
        if axis == Axis::Rows {
            return Ok(self.row_sums(from, from)?.into_iter().map(|[squares, ..]| squares).collect());
        }
        self.run(|lane| {
            let runs = lane.temporary_matrix(from.rows.div_ceil(RUN), from.columns)?;
            let total = lane.temporary_matrix(1, from.columns)?;
            lane.launch(c"column_sums", runs.values(), &[&runs, &span(from), &RUN, &true])?;
            lane.launch(c"column_sums", total.values(), &[&total, &runs, &runs.rows, &false])?;
            lane.download(total.address, total.values())
        })
    }

    fn peak(&self, from: View<Self>) -> Result<f32> {
        Ok(f32::from_bits(self.row_sums(from, from)?.into_iter().map(|[.., peak]| peak.to_bits()).max().unwrap_or(0)))
    }

    fn cross(&self, to: &mut Matrix<Self>, left: View<Self>, right: View<Self>, factor: f32) -> Result<()> {
        self.change(to, |lane, to| {
            lane.multiply(Gemm {
                alpha: factor,
                beta: 1.0,
                ..Gemm::new(to.plain(), span(left).transposed(), span(right).plain())
            })
        })
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>) -> Result<()> {
        self.change(to, |lane, to| lane.gram(to, span(rows)))
    }

    fn mirror(&self, square: &mut Matrix<Self>) -> Result<()> {
        self.change(square, |lane, square| transpose(lane, square, square, true))
    }

    fn add_diagonal(&self, square: &mut Matrix<Self>, values: &[f32]) -> Result<()> {
        self.run(|lane| {
            let column = DeviceView::dense(lane.send(values)?, values.len(), 1);
            lane.launch(c"add", values.len(), &[&span(square.view().diagonal()), &column])
        })
    }

    fn factor(&self, square: &mut Matrix<Self>) -> Result<bool> {
        let is_definite = self.change(square, |lane, square| {
            let is_definite = lane.factor(square)?;
            lane.launch(c"clear_lower", square.values(), &[&square]).map(|()| is_definite)
        })?;
        Ok(is_definite && self.download(square.view().diagonal())?.iter().all(|pivot| pivot.is_normal()))
    }

    fn solve(&self, factor: View<Self>, columns: &mut Matrix<Self>) -> Result<()> {
        self.change(columns, |lane, columns| lane.solve(span(factor), columns))
    }

    fn choose_scales(
        &self,
        weight: View<Self>,
        importance: &[f32],
        format: Format,
        rule: ScaleRule,
    ) -> Result<Matrix<Self>> {
        let groups = weight.rows.div_ceil(format.group_shape(weight.rows)[1]);
        self.build(groups, weight.columns, |lane, to| {
            gptq::choose_scales(lane, to, span(weight), importance, format, rule)
        })
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>> {
        self.build(problem.target.rows, problem.target.columns, |lane, to| gptq::gptq(lane, problem, to))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>> {
        let bytes = format.code_bytes(values.rows, values.columns);
        let group = format.group_shape(values.columns)[1];
        let codes = self.run(|lane| lane.allocate(bytes))?;
        self.run(|lane| {
            lane.launch(
                c"encode",
                bytes,
                &[&codes.address, &span(values), &span(scales), &group, &formats::is_fp4(format)],
            )?;
            lane.download(codes.address, bytes)
        })
    }
}
