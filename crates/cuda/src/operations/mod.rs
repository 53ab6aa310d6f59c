//! Each operation of the backend, as launches on one lane. Only index lists and per-row results cross to the host.

mod arguments;
mod formats;
mod gptq;
mod linear;
mod mixers;

use narrowcast_codec::{Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{
    AttentionOperands, Axis, Backend, BackendTypes, DeltaRuleOperands, DeviceMemory, Gate, GptqProblem, LogitSums,
    Matrix, Normalization, Product, Rotation, RouterOperands, Routes, View, positions,
};

use self::arguments::{WARP, address_or_null, device_view};
use self::linear::{Encoded, Staged};
use crate::Gpu;
use crate::blas::{DeviceView, F32_BYTES, Gemm};
use crate::driver::{Buffer, INDEX_BYTES, Lane, Result};

/// Columns are summed in runs of this many rows, and then across the runs.
const COLUMN_SUM_ROWS: usize = 128;

/// What the kernel `row_sums` finds in one row.
struct RowSums {
    squares: f32,
    /// The sum of squares of its difference from another row.
    squared_error: f32,
    peak: f32,
}

/// A row that the kernel `compare_logits` writes.
type LogitRow = [f32; LOGIT_ROW_VALUES];
const LOGIT_ROW_VALUES: usize = 9;

fn logit_sums(row: LogitRow) -> LogitSums {
    let [p_peak, q_peak, p_best, q_best, p_mass, q_mass, p_target, q_target, gap] = row;
    LogitSums {
        peak: [p_peak, q_peak],
        best: [p_best as usize, q_best as usize],
        mass: [p_mass.into(), q_mass.into()],
        gap: gap.into(),
        target: [p_target, q_target],
    }
}

fn transpose(lane: &mut Lane, to: DeviceView, from: DeviceView, lower_only: bool) -> Result<()> {
    // Each block of threads writes a tile of this shape.
    const TILE_ROWS: usize = 8;
    const TILE_COLUMNS: usize = 32;
    let threads = to.rows.next_multiple_of(TILE_ROWS) * to.columns.next_multiple_of(TILE_COLUMNS);
    lane.launch(c"transpose", threads, &[&to, &from, &lower_only])
}

impl Gpu {
    /// A new matrix, all of which `fill` writes.
    fn build(
        &self,
        rows: usize,
        columns: usize,
        fill: impl FnOnce(&mut Lane, DeviceView) -> Result<()>,
    ) -> Result<Matrix<Self>> {
        // It is allocated in an operation of its own, so that it outlives the work on it even if that fails.
        let buffer = self.run(|lane| lane.allocate(F32_BYTES * rows * columns))?;
        let matrix = Matrix { buffer, rows, columns };
        self.change(&matrix, fill)?;
        Ok(matrix)
    }

    /// Runs `work` on a lane, with the matrix as the kernels take it.
    fn change<T>(&self, matrix: &Matrix<Self>, work: impl FnOnce(&mut Lane, DeviceView) -> Result<T>) -> Result<T> {
        self.run(|lane| work(lane, device_view(matrix.view())))
    }

    fn row_sums(&self, from: View<Self>, other: View<Self>) -> Result<impl Iterator<Item = RowSums> + use<>> {
        const FIELDS: usize = 3;
        let rows: Vec<[f32; FIELDS]> = self.run(|lane| {
            let sums = lane.temporary_matrix(from.rows, FIELDS)?;
            lane.launch(c"row_sums", WARP * from.rows, &[&sums, &device_view(from), &device_view(other)])?;
            lane.download(sums.address, from.rows)
        })?;
        Ok(rows.into_iter().map(|[squares, squared_error, peak]| RowSums { squares, squared_error, peak }))
    }
}

impl BackendTypes for Gpu {
    type Buffer = Buffer;
    type Staged = Staged;
}

impl Backend for Gpu {
    const BATCH_TOKENS: usize = 16_384;

    fn device_memory(&self) -> Option<DeviceMemory> {
        Some(self.memory)
    }

    fn stage(&self, stored: &Stored) -> Result<Option<Staged>> {
        linear::stage(self, stored)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>> {
        self.build(rows, columns, Lane::clear)
    }

    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>> {
        let buffer = self.run(|lane| lane.upload(bytemuck::cast_slice(&values)))?;
        Ok(Matrix { buffer, rows: values.len() / columns, columns })
    }

    fn download(&self, from: View<Self>) -> Result<Vec<f32>> {
        // A copy to the host takes values without gaps.
        let packed = if from.stride == from.columns { None } else { Some(self.splice(&[from])?) };
        let dense = device_view(packed.as_ref().map_or(from, Matrix::view));
        self.run(|lane| lane.download(dense.address, dense.values()))
    }

    fn decode(&self, stored: &Stored) -> Result<Matrix<Self>> {
        self.build(stored.rows.len(), stored.columns, |lane, to| {
            Encoded::send(lane, stored)?.decode(lane, to, stored.rows.start)
        })
    }

    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>> {
        let columns = parts.iter().map(|part| part.columns).sum();
        self.build(parts[0].rows, columns, |lane, mut rest| {
            for from in parts.iter().copied().map(device_view) {
                lane.launch(c"copy", from.values(), &[&rest, &from])?;
                rest = rest.columns(from.columns, rest.columns - from.columns);
            }
            Ok(())
        })
    }

    fn linear(&self, input: View<Self>, products: &[Product<Self>], output: &mut Matrix<Self>) -> Result<()> {
        self.change(output, |lane, to| linear::linear(self, lane, device_view(input), products, to))
    }

    fn round(&self, input: View<Self>, rounding: Rounding) -> Result<Matrix<Self>> {
        let group = rounding.group_length(input.columns);
        let is_fp4 = formats::is_fp4(rounding.format);
        let is_power_of_two = rounding.rule == ScaleRule::PowerOfTwo;
        self.build(input.rows, input.columns, |lane, to| {
            let groups = to.rows * to.columns.div_ceil(group);
            lane.launch(c"round_groups", WARP * groups, &[&to, &device_view(input), &group, &is_fp4, &is_power_of_two])
        })
    }

    fn normalize(&self, input: View<Self>, norm: &Normalization<Self>) -> Result<Matrix<Self>> {
        let weight = device_view(norm.weight).address;
        let bias = address_or_null(norm.bias);
        let size = norm.weight.columns;
        self.build(input.rows, input.columns, |lane, to| {
            lane.launch(
                c"normalize",
                WARP * to.values() / size,
                &[&to, &device_view(input), &weight, &bias, &size, &norm.offset, &norm.epsilon],
            )
        })
    }

    fn rotate(&self, heads: &mut Matrix<Self>, sequences: &[usize], rotation: &Rotation) -> Result<()> {
        let Rotation { head_size, start, frequencies, magnitude, interleaved } = *rotation;
        self.change(heads, |lane, to| {
            let positions = lane.send_indices(positions(sequences))?;
            let pairs = frequencies.len();
            let frequencies = lane.send(frequencies)?;
            lane.launch(
                c"rotate",
                to.rows * pairs,
                &[&to, &positions, &frequencies, &pairs, &head_size, &start, &interleaved, &magnitude],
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
            let tap_count = taps.columns / to.columns;
            lane.launch(
                c"convolve",
                to.values(),
                &[&to, &device_view(input), &positions, &device_view(taps).address, &tap_count],
            )
        })
    }

    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>> {
        let width = rule.channels.columns - 2 * rule.key_heads * rule.key_size;
        self.build(rule.channels.rows, width, |lane, to| mixers::delta_rule(self, lane, sequences, rule, to))
    }

    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>> {
        // These are the numbers of the enum in `tokens.cuh`.
        let kind: usize = match kind {
            Gate::Silu => 0,
            Gate::GeluTanh => 1,
            Gate::Sigmoid => 2,
        };
        self.build(values.rows, values.columns, |lane, to| {
            lane.launch(c"gate", to.values(), &[&to, &device_view(gates), &device_view(values), &kind])
        })
    }

    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>> {
        self.build(pairs.rows, pairs.columns / 2, |lane, to| {
            lane.launch(c"clamped_gate", to.values(), &[&to, &device_view(pairs), &alpha, &limit])
        })
    }

    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<()> {
        // To the kernel, a cap of zero is none.
        self.change(values, |lane, to| lane.launch(c"scale", to.values(), &[&to, &factor, &cap.unwrap_or(0.0)]))
    }

    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Routes> {
        let RouterOperands { chosen, sigmoid, bias, groups: [groups, kept], renormalize, scale } = *router;
        self.run(|lane| {
            let slots = logits.rows * chosen;
            let experts = lane.temporary(INDEX_BYTES * slots)?;
            let weights = lane.temporary(F32_BYTES * slots)?;
            // Each token has a sort key for each expert and for each group.
            let sort_keys = lane.temporary(size_of::<u32>() * logits.rows * (logits.columns + groups))?;
            lane.launch(
                c"route",
                logits.rows,
                &[
                    &experts,
                    &weights,
                    &sort_keys,
                    &device_view(logits),
                    &address_or_null(bias),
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
            lane.launch(c"gather", to.values(), &[&to, &device_view(from), &rows])
        })
    }

    fn scatter_add(&self, to: &mut Matrix<Self>, from: View<Self>, rows: &[usize], factors: &[f32]) -> Result<()> {
        // One thread adds all sources of a target in their order, which the stable sort keeps.
        let mut sources = Vec::from_iter(0..rows.len());
        sources.sort_by_key(|&source| rows[source]);
        let mut targets = Vec::new();
        let mut starts = vec![0];
        let mut end = 0;
        for run in sources.chunk_by(|&left, &right| rows[left] == rows[right]) {
            targets.push(rows[run[0]]);
            end += run.len();
            starts.push(end);
        }
        self.change(to, |lane, sums| {
            let threads = targets.len() * sums.columns;
            let targets = lane.send_indices(targets)?;
            let starts = lane.send_indices(starts)?;
            let sources = lane.send_indices(sources)?;
            let factors = lane.send(factors)?;
            lane.launch(c"scatter_add", threads, &[&sums, &device_view(from), &targets, &starts, &sources, &factors])
        })
    }

    fn distances(&self, reference: View<Self>, other: View<Self>) -> Result<Vec<f32>> {
        let distance =
            |row: RowSums| if row.squared_error == 0.0 { 0.0 } else { (row.squared_error / row.squares).sqrt() };
        Ok(self.row_sums(reference, other)?.map(distance).collect())
    }

    fn compare_logits(
        &self,
        [source, candidate]: [View<Self>; 2],
        targets: &[Option<usize>],
    ) -> Result<Vec<LogitSums>> {
        let rows: Vec<LogitRow> = self.run(|lane| {
            let sums = lane.temporary_matrix(targets.len(), LOGIT_ROW_VALUES)?;
            // A token without a target gets a column that lies outside every tile.
            let columns = lane.send_indices(targets.iter().map(|target| target.unwrap_or(usize::MAX)))?;
            lane.launch(
                c"compare_logits",
                WARP * sums.rows,
                &[&sums, &device_view(source), &device_view(candidate), &columns],
            )?;
            lane.download(sums.address, sums.rows)
        })?;
        Ok(rows.into_iter().map(logit_sums).collect())
    }

    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<()> {
        self.change(to, |lane, whole| {
            let rows = whole.rows(first..first + from.rows);
            lane.launch(c"copy", device_view(from).values(), &[&rows, &device_view(from)])
        })
    }

    fn transpose(&self, from: View<Self>) -> Result<Matrix<Self>> {
        self.build(from.columns, from.rows, |lane, to| transpose(lane, to, device_view(from), false))
    }

    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<()> {
        self.change(matrix, |lane, to| {
            let factors = lane.send(factors)?;
            lane.launch(c"rescale", to.values(), &[&to, &factors, &(axis == Axis::Rows)])
        })
    }

    fn squares(&self, from: View<Self>, axis: Axis) -> Result<Vec<f32>> {
        if axis == Axis::Rows {
            return Ok(self.row_sums(from, from)?.map(|row| row.squares).collect());
        }
        self.run(|lane| {
            let runs = lane.temporary_matrix(from.rows.div_ceil(COLUMN_SUM_ROWS), from.columns)?;
            let total = lane.temporary_matrix(1, from.columns)?;
            // The last argument says whether the kernel squares the values.
            lane.launch(c"column_sums", runs.values(), &[&runs, &device_view(from), &COLUMN_SUM_ROWS, &true])?;
            lane.launch(c"column_sums", total.values(), &[&total, &runs, &runs.rows, &false])?;
            lane.download(total.address, total.values())
        })
    }

    fn peak(&self, from: View<Self>) -> Result<f32> {
        // The bits of magnitudes sort as the magnitudes do, with NaN above them all.
        let peak_bits = self.row_sums(from, from)?.map(|row| row.peak.to_bits()).max().unwrap_or(0);
        Ok(f32::from_bits(peak_bits))
    }

    fn cross(&self, to: &mut Matrix<Self>, left: View<Self>, right: View<Self>, factor: f32) -> Result<()> {
        self.change(to, |lane, sums| {
            let product = Gemm::new(sums.plain(), device_view(left).transposed(), device_view(right).plain());
            lane.multiply(Gemm { alpha: factor, beta: 1.0, ..product })
        })
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>) -> Result<()> {
        self.change(to, |lane, sums| lane.gram(sums, device_view(rows)))
    }

    fn mirror(&self, square: &mut Matrix<Self>) -> Result<()> {
        self.change(square, |lane, view| transpose(lane, view, view, true))
    }

    fn add_diagonal(&self, square: &mut Matrix<Self>, values: &[f32]) -> Result<()> {
        self.run(|lane| {
            let column = DeviceView::dense(lane.send(values)?, values.len(), 1);
            lane.launch(c"add", values.len(), &[&device_view(square.view().diagonal()), &column])
        })
    }

    fn factor(&self, square: &mut Matrix<Self>) -> Result<bool> {
        let is_definite = self.change(square, |lane, view| {
            let succeeded = lane.factor(view)?;
            lane.launch(c"clear_lower", view.values(), &[&view])?;
            Ok(succeeded)
        })?;
        if !is_definite {
            return Ok(false);
        }
        let pivots = self.download(square.view().diagonal())?;
        Ok(pivots.iter().all(|pivot| pivot.is_normal()))
    }

    fn solve(&self, factor: View<Self>, columns: &mut Matrix<Self>) -> Result<()> {
        self.change(columns, |lane, view| lane.solve(device_view(factor), view))
    }

    fn choose_scales(
        &self,
        weight: View<Self>,
        importance: &[f32],
        format: Format,
        rule: ScaleRule,
    ) -> Result<Matrix<Self>> {
        let [_, group_inputs] = format.group_shape(weight.rows);
        let groups = weight.rows.div_ceil(group_inputs);
        self.build(groups, weight.columns, |lane, to| {
            gptq::choose_scales(lane, to, device_view(weight), importance, format, rule)
        })
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>> {
        self.build(problem.target.rows, problem.target.columns, |lane, to| gptq::gptq(lane, problem, to))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>> {
        let bytes = format.code_bytes(values.rows, values.columns);
        let [_, group] = format.group_shape(values.columns);
        let codes = self.run(|lane| lane.allocate(bytes))?;
        self.run(|lane| {
            lane.launch(
                c"encode",
                bytes,
                &[&codes.address, &device_view(values), &device_view(scales), &group, &formats::is_fp4(format)],
            )?;
            lane.download(codes.address, bytes)
        })
    }
}
