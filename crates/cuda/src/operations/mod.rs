//! Each operation of the backend, as launches in the queue. Short ones are written here, and the others have modules.

mod algebra;
mod arguments;
mod attention;
mod blocks;
mod formats;
mod gptq;
mod linear;
mod recurrent;
mod rows;

use std::ops::Range;

use narrowcast_codec::{Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{
    AttentionOperands, Axis, Backend, BackendTypes, BlockPlace, DeltaRuleOperands, DeviceProfile, Gate, GptqProblem,
    HyperOperands, LogitSums, Matrix, Normalization, PoolingOperands, Precision, Product, Rotation, RouterOperands,
    RowFormat, RowPlace, Score, StateSpaceOperands, View, positions,
};

use self::algebra::{PEAK, ROW_SUMS, SQUARED_ERROR, SQUARES};
use self::arguments::{WARP, address_or_null, device_view};
use self::blocks::Block;
use self::linear::Staged;
use crate::Gpu;
use crate::blas::{DeviceView, F32_BYTES};
use crate::driver::{Buffer, Queue, Result};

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

impl Gpu {
    /// A new matrix, all of which `fill` writes.
    fn build(
        &self,
        rows: usize,
        columns: usize,
        fill: impl FnOnce(&mut Queue, DeviceView) -> Result<()>,
    ) -> Result<Matrix<Self>> {
        let matrix = self.allocate(rows, columns)?;
        self.change(&matrix, fill)?;
        Ok(matrix)
    }

    /// Queues `work`, with the matrix as the kernels take it.
    fn change<T>(&self, matrix: &Matrix<Self>, work: impl FnOnce(&mut Queue, DeviceView) -> Result<T>) -> Result<T> {
        self.run(|queue| work(queue, device_view(matrix.view())))
    }
}

impl BackendTypes for Gpu {
    type Buffer = Buffer;
    type Staged = Staged;
    type Block = Block;
}

impl Backend for Gpu {
    fn profile(&self) -> DeviceProfile {
        self.profile
    }

    fn with_precision(&self, precision: Precision) -> Self {
        let mut gpu = self.clone();
        gpu.precision = precision;
        gpu
    }

    fn stage(&self, stored: &Stored) -> Result<Staged> {
        self.run(|queue| linear::stage(queue, stored))
    }

    fn allocate(&self, rows: usize, columns: usize) -> Result<Matrix<Self>> {
        Ok(Matrix { buffer: self.run(|queue| queue.allocate(F32_BYTES * rows * columns))?, rows, columns })
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>> {
        self.build(rows, columns, Queue::clear)
    }

    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>> {
        let buffer = self.run(|queue| queue.upload(bytemuck::cast_slice(&values)))?;
        Ok(Matrix { buffer, rows: values.len() / columns, columns })
    }

    fn download(&self, from: View<Self>) -> Result<Vec<f32>> {
        // A copy to the host takes values without gaps.
        let packed = if from.stride == from.columns { None } else { Some(self.splice(&[from])?) };
        let dense = device_view(packed.as_ref().map_or(from, Matrix::view));
        self.run(|queue| queue.download(dense.address, dense.values()))
    }

    fn decode(&self, parts: &[Stored]) -> Result<Matrix<Self>> {
        let rows = parts.iter().map(|part| part.rows.len()).sum();
        self.build(rows, parts[0].columns, |queue, to| linear::decode(queue, parts, to))
    }

    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>> {
        let columns = parts.iter().map(|part| part.columns).sum();
        let parts = Vec::from_iter(parts.iter().copied().map(device_view));
        self.build(parts[0].rows, columns, |queue, to| rows::splice(queue, to, &parts))
    }

    fn linear(&self, input: View<Self>, products: &[Product<Self>], output: &mut Matrix<Self>) -> Result<()> {
        self.change(output, |queue, to| linear::linear(self, queue, device_view(input), products, to))
    }

    fn round(&self, input: View<Self>, rounding: Rounding) -> Result<Matrix<Self>> {
        let group = rounding.group_length(input.columns);
        let grid = formats::grid_of(rounding.format);
        let is_power_of_two = rounding.rule == ScaleRule::PowerOfTwo;
        let is_static = rounding.rule == ScaleRule::Static;
        self.build(input.rows, input.columns, |queue, to| {
            let groups = to.rows * to.columns.div_ceil(group);
            queue.launch(
                "round_groups",
                WARP * groups,
                &[&to, &device_view(input), &group, &grid, &is_power_of_two, &is_static],
            )
        })
    }

    fn normalize(&self, input: View<Self>, norm: &Normalization<Self>) -> Result<Matrix<Self>> {
        let weight = device_view(norm.weight).address;
        let bias = address_or_null(norm.bias);
        let size = norm.weight.columns;
        self.build(input.rows, input.columns, |queue, to| {
            queue.launch(
                "normalize",
                WARP * to.values() / size,
                &[&to, &device_view(input), &weight, &bias, &size, &norm.offset, &norm.epsilon],
            )
        })
    }

    fn rotate(&self, heads: &mut Matrix<Self>, sequences: &[usize], rotation: &Rotation) -> Result<()> {
        let Rotation { head_size, start, frequencies, magnitude, interleaved } = *rotation;
        self.change(heads, |queue, to| {
            let positions = queue.send_indices(positions(sequences))?;
            let pairs = frequencies.len();
            let frequencies = queue.send(frequencies)?;
            queue.launch(
                "rotate",
                to.rows * pairs,
                &[&to, &positions, &frequencies, &pairs, &head_size, &start, &interleaved, &magnitude],
            )
        })
    }

    fn attend(&self, sequences: &[usize], attention: &AttentionOperands<Self>) -> Result<Matrix<Self>> {
        let width = attention.values.columns / attention.kv_heads * attention.heads;
        self.build(attention.queries.rows, width, |queue, to| attention::attend(self, queue, sequences, attention, to))
    }

    fn convolve(
        &self,
        input: View<Self>,
        sequences: &[usize],
        taps: View<Self>,
        bias: Option<View<Self>>,
    ) -> Result<Matrix<Self>> {
        self.build(input.rows, input.columns, |queue, to| {
            let positions = queue.send_indices(positions(sequences))?;
            let tap_count = taps.columns / to.columns;
            queue.launch(
                "convolve",
                to.values(),
                &[&to, &device_view(input), &positions, &device_view(taps).address, &address_or_null(bias), &tap_count],
            )
        })
    }

    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>> {
        let width = rule.channels.columns - 2 * rule.key_heads * rule.key_size;
        self.build(rule.channels.rows, width, |queue, to| recurrent::delta_rule(self, queue, sequences, rule, to))
    }

    fn state_space(&self, sequences: &[usize], space: &StateSpaceOperands<Self>) -> Result<Matrix<Self>> {
        self.build(space.channels.rows, space.width(), |queue, to| {
            recurrent::state_space(self, queue, sequences, space, to)
        })
    }

    fn pool(&self, sequences: &[usize], pooling: &PoolingOperands<Self>) -> Result<Matrix<Self>> {
        let [values, logits, bias] = [pooling.values, pooling.logits, pooling.position_bias].map(device_view);
        self.build(values.rows, pooling.entry_size(), |queue, to| {
            let positions = queue.send_indices(positions(sequences))?;
            let lengths =
                queue.send_indices(sequences.iter().flat_map(|&length| std::iter::repeat_n(length, length)))?;
            queue.launch("pool", to.values(), &[&to, &values, &logits, &bias, &positions, &lengths])
        })
    }

    fn hyper_weights(&self, logits: View<Self>, hyper: &HyperOperands<Self>) -> Result<Matrix<Self>> {
        let HyperOperands { streams, epsilon, iterations, .. } = *hyper;
        let [scales, base] = [hyper.scales, hyper.base].map(|row| device_view(row).address);
        self.build(logits.rows, logits.columns, |queue, to| {
            queue.launch(
                "hyper_weights",
                to.rows,
                &[&to, &device_view(logits), &scales, &base, &streams, &iterations, &epsilon],
            )
        })
    }

    fn mix_streams(&self, streams: View<Self>, count: usize, weights: View<Self>) -> Result<Matrix<Self>> {
        self.build(streams.rows, (streams.columns / count) * (weights.columns / count), |queue, to| {
            queue.launch("mix_streams", to.values(), &[&to, &device_view(streams), &device_view(weights), &count])
        })
    }

    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>> {
        // These are the numbers of the enum in `tokens.cuh`.
        let number: usize = match kind {
            Gate::Silu | Gate::ClampedSilu(_) => 0,
            Gate::GeluTanh => 1,
            Gate::Sigmoid => 2,
            Gate::Relu => 3,
        };
        let limit = if let Gate::ClampedSilu(limit) = kind { limit } else { f32::INFINITY };
        self.build(values.rows, values.columns, |queue, to| {
            queue.launch("gate", to.values(), &[&to, &device_view(gates), &device_view(values), &number, &limit])
        })
    }

    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>> {
        self.build(pairs.rows, pairs.columns / 2, |queue, to| {
            queue.launch("clamped_gate", to.values(), &[&to, &device_view(pairs), &alpha, &limit])
        })
    }

    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<()> {
        // To the kernel, a cap of zero is none.
        self.change(values, |queue, to| queue.launch("scale", to.values(), &[&to, &factor, &cap.unwrap_or(0.0)]))
    }

    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Matrix<Self>> {
        let RouterOperands { chosen, score, listed, bias, groups: [groups, kept], renormalize, scale } = *router;
        // These are the numbers of the enum in `tokens.cuh`.
        let kind: usize = match score {
            Score::Softmax => 0,
            Score::Sigmoid => 1,
            Score::SqrtSoftplus => 2,
        };
        let listed = listed.map_or(DeviceView::dense(0, 0, 0), device_view);
        self.build(logits.rows, 2 * chosen, |queue, to| {
            // Each token has a sort key for each expert and for each group.
            let sort_keys = queue.temporary(size_of::<u32>() * logits.rows * (logits.columns + groups))?;
            let bias = address_or_null(bias);
            queue.launch(
                "route",
                to.rows,
                &[&to, &sort_keys, &device_view(logits), &bias, &listed, &kind, &groups, &kept, &renormalize, &scale],
            )
        })
    }

    fn gather(&self, from: View<Self>, rows: &[usize]) -> Result<Matrix<Self>> {
        let addresses = rows.iter().map(|&row| device_view(from).row_address(row));
        self.build(rows.len(), from.columns, |queue, to| rows::gather(queue, to, addresses))
    }

    fn scatter_add(&self, to: &mut Matrix<Self>, from: View<Self>, rows: &[usize], factors: &[f32]) -> Result<()> {
        self.change(to, |queue, sums| {
            let targets = Vec::from_iter(rows.iter().map(|&row| sums.row_address(row)));
            rows::scatter_add(queue, device_view(from), &targets, factors)
        })
    }

    fn distances(&self, reference: View<Self>, other: View<Self>) -> Result<Vec<f32>> {
        let rows: Vec<[f32; ROW_SUMS]> = self.run(|queue| {
            let sums = algebra::row_sums(queue, device_view(reference), device_view(other))?;
            queue.download(sums.address, sums.rows)
        })?;
        let distance = |row: [f32; ROW_SUMS]| {
            if row[SQUARED_ERROR] == 0.0 { 0.0 } else { (row[SQUARED_ERROR] / row[SQUARES]).sqrt() }
        };
        Ok(rows.into_iter().map(distance).collect())
    }

    fn compare_logits(
        &self,
        [source, candidate]: [View<Self>; 2],
        targets: &[Option<usize>],
    ) -> Result<Vec<LogitSums>> {
        let rows: Vec<LogitRow> = self.run(|queue| {
            let sums = queue.temporary_matrix(targets.len(), LOGIT_ROW_VALUES)?;
            // A token without a target gets a column that lies outside every tile.
            let columns = queue.send_indices(targets.iter().map(|target| target.unwrap_or(usize::MAX)))?;
            queue.launch(
                "compare_logits",
                WARP * sums.rows,
                &[&sums, &device_view(source), &device_view(candidate), &columns],
            )?;
            queue.download(sums.address, sums.rows)
        })?;
        Ok(rows.into_iter().map(logit_sums).collect())
    }

    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<()> {
        self.change(to, |queue, whole| {
            let rows = whole.rows(first..first + from.rows);
            queue.launch("copy", device_view(from).values(), &[&rows, &device_view(from)])
        })
    }

    fn add_scaled(&self, to: &mut Matrix<Self>, from: View<Self>, factor: f32) -> Result<()> {
        self.change(to, |queue, sums| queue.launch("add_scaled", sums.values(), &[&sums, &device_view(from), &factor]))
    }

    fn transpose(&self, from: View<Self>, count: usize) -> Result<Matrix<Self>> {
        self.build(count * from.columns, from.rows / count, |queue, to| {
            algebra::transpose(queue, to, device_view(from), from.columns, false)
        })
    }

    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<()> {
        // To the kernel, a height of zero means a factor for each row.
        let height = match axis {
            Axis::Rows => 0,
            Axis::Columns => matrix.rows / (factors.len() / matrix.columns),
        };
        self.change(matrix, |queue, to| {
            let factors = queue.send(factors)?;
            queue.launch("rescale", to.values(), &[&to, &factors, &height])
        })
    }

    fn row_squares(&self, from: View<Self>) -> Result<Matrix<Self>> {
        self.build(from.rows, 1, |queue, to| {
            let sums = algebra::row_sums(queue, device_view(from), device_view(from))?;
            rows::splice(queue, to, &[sums.columns(SQUARES, 1)])
        })
    }

    fn add_column_squares(&self, to: &mut Matrix<Self>, from: View<Self>, count: usize) -> Result<()> {
        self.change(to, |queue, sums| algebra::add_column_squares(queue, sums, device_view(from), count))
    }

    fn raise_peak(&self, peak: &mut Matrix<Self>, from: View<Self>) -> Result<()> {
        self.change(peak, |queue, to| {
            let sums = algebra::row_sums(queue, device_view(from), device_view(from))?;
            queue.launch("raise_peak", WARP, &[&to.address, &sums.columns(PEAK, 1)])
        })
    }

    fn cross(&self, to: &mut Matrix<Self>, operands: [View<Self>; 2], count: usize, factor: f32) -> Result<()> {
        self.change(to, |queue, sums| {
            algebra::cross(queue, sums, operands.map(device_view), count, factor, self.precision)
        })
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>, count: usize) -> Result<()> {
        self.change(to, |queue, sums| {
            algebra::gram(queue, sums, device_view(rows), count, self.tile_values, self.precision)
        })
    }

    fn mirror(&self, squares: &mut Matrix<Self>) -> Result<()> {
        self.change(squares, |queue, view| algebra::transpose(queue, view, view, view.columns, true))
    }

    fn diagonals(&self, squares: View<Self>) -> Result<Matrix<Self>> {
        self.build(squares.rows / squares.columns, squares.columns, |queue, to| {
            queue.launch("diagonals", to.values(), &[&to.address, &device_view(squares)])
        })
    }

    fn reorder(&self, squares: View<Self>, order: &[usize], added: &[f32]) -> Result<Matrix<Self>> {
        self.build(squares.rows, squares.columns, |queue, to| {
            let order = queue.send_indices(order.iter().copied())?;
            let added = queue.send(added)?;
            queue.launch("reorder", to.values(), &[&to, &device_view(squares), &order, &added])
        })
    }

    fn factor(&self, squares: &mut Matrix<Self>) -> Result<()> {
        self.change(squares, |queue, view| {
            let verdicts = queue.factor(view)?;
            queue.launch("finish_factors", view.values(), &[&view, &verdicts])
        })
    }

    fn solve(&self, factors: View<Self>, columns: &mut Matrix<Self>) -> Result<()> {
        self.change(columns, |queue, view| queue.solve(device_view(factors), view))
    }

    fn choose_scales(
        &self,
        weights: View<Self>,
        count: usize,
        importance: &[f32],
        rounding: Rounding,
    ) -> Result<Matrix<Self>> {
        let inputs = weights.rows / count;
        let [_, group_inputs] = rounding.format.group_shape(inputs);
        self.build(count * inputs.div_ceil(group_inputs), weights.columns, |queue, to| {
            gptq::choose_scales(queue, to, device_view(weights), inputs, importance, rounding)
        })
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>> {
        self.build(problem.target.rows, problem.target.columns, |queue, to| gptq::gptq(queue, problem, to))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>> {
        let bytes = format.code_bytes(values.rows, values.columns);
        let [_, group] = format.group_shape(values.columns);
        let codes = self.run(|queue| queue.allocate(bytes))?;
        self.run(|queue| {
            queue.launch(
                "encode",
                bytes,
                &[&codes.address, &device_view(values), &device_view(scales), &group, &formats::grid_of(format)],
            )?;
            queue.download(codes.address, bytes)
        })
    }

    fn allocate_block(&self, bytes: usize, place: BlockPlace) -> Result<Block> {
        self.run(|queue| match place {
            BlockPlace::Device => queue.allocate(bytes).map(Block::Device),
            BlockPlace::Host => queue.allocate_host_block(bytes).map(Block::Host),
        })
    }

    fn upload_block(&self, bytes: &[u8]) -> Result<Block> {
        self.run(|queue| queue.upload(bytes).map(Block::Device))
    }

    fn download_block(&self, block: &Block) -> Result<Vec<u8>> {
        let Block::Device(buffer) = block else { unreachable!("only a block on the device is downloaded") };
        self.run(|queue| queue.download(buffer.address, buffer.bytes))
    }

    fn read_rows(&self, runs: &[(&Block, Range<usize>)], format: RowFormat) -> Result<Matrix<Self>> {
        let rows = runs.iter().map(|(_, run)| run.len()).sum();
        self.build(rows, format.columns, |queue, to| blocks::read_rows(queue, runs, format, to))
    }

    fn write_rows(&self, runs: &mut [(&mut Block, Range<usize>)], format: RowFormat, from: View<Self>) -> Result<()> {
        self.run(|queue| blocks::write_rows(queue, runs, format, device_view(from)))
    }

    fn gather_rows(&self, blocks: &[&Block], rows: &[RowPlace], columns: usize) -> Result<Matrix<Self>> {
        self.build(rows.len(), columns, |queue, to| blocks::gather_rows(queue, blocks, rows, to))
    }

    fn add_to_rows(
        &self,
        blocks: &mut [&mut Block],
        from: View<Self>,
        rows: &[RowPlace],
        factors: &[f32],
    ) -> Result<()> {
        self.run(|queue| blocks::add_to_rows(queue, blocks, device_view(from), rows, factors))
    }
}
