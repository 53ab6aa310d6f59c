//! What a device must be able to do.

use std::ops::Range;

use narrowcast_codec::{Format, Rounding, Stored};

use crate::{
    AttentionOperands, Axis, BackendTypes, BlockPlace, DeltaRuleOperands, DeviceProfile, Error, Gate, GptqProblem,
    HyperOperands, LogitSums, Matrix, Normalization, PoolingOperands, Precision, Product, Rotation, RouterOperands,
    RowFormat, RowPlace, StateSpaceOperands, View,
};

type Result<T> = std::result::Result<T, Error>;

/// A device. Its clones share their memory. Shapes that do not fit together are a bug in the caller, and panic. NaN is
/// passed on.
///
/// Operations take effect in the order of their calls, but may return before they are done. Only those that give values
/// to the host wait for the device. Where an operation takes a `count`, its operands are stacks of that many matrices of
/// one shape, one below another.
pub trait Backend: BackendTypes + Clone + Send + Sync {
    /// Its sizes and its memory.
    fn profile(&self) -> DeviceProfile;

    /// The same device, on which [`Self::linear`], [`Self::attend`], [`Self::cross`] and [`Self::gram`] have this
    /// precision. A new backend has [`Precision::F32`].
    fn with_precision(&self, precision: Precision) -> Self;

    /// Sends rows of a weight ahead of their use.
    fn stage(&self, stored: &Stored) -> Result<Self::Staged>;

    /// A matrix of zeros.
    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>>;

    /// A matrix whose values are undefined until they are written.
    fn allocate(&self, rows: usize, columns: usize) -> Result<Matrix<Self>>;

    /// Takes row-major values to the device.
    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>>;

    /// Brings values back, row-major.
    fn download(&self, from: View<Self>) -> Result<Vec<f32>>;

    /// The values of stored rows of one width, one part below another.
    fn decode(&self, parts: &[Stored]) -> Result<Matrix<Self>>;

    /// The parts, side by side.
    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>>;

    /// A grouped matrix product. Each [`Product`] writes its own rows of `output`, which ascend.
    fn linear(&self, input: View<Self>, products: &[Product<Self>], output: &mut Matrix<Self>) -> Result<()>;

    /// Rounds to a narrow format and back, as an engine does before a quantized product.
    fn round(&self, input: View<Self>, rounding: Rounding) -> Result<Matrix<Self>>;

    /// Normalizes each run of as many values as the norm has weights.
    fn normalize(&self, input: View<Self>, norm: &Normalization<Self>) -> Result<Matrix<Self>>;

    /// The rotary embedding: rotates pairs within each head by the token's position in its sequence.
    fn rotate(&self, heads: &mut Matrix<Self>, sequences: &[usize], rotation: &Rotation) -> Result<()>;

    /// Causal softmax attention, in memory that is linear in the length.
    fn attend(&self, sequences: &[usize], attention: &AttentionOperands<Self>) -> Result<Matrix<Self>>;

    /// A causal convolution of each channel over time, then SiLU. `taps` is one row of `[channel, tap]`, and `bias` one row.
    fn convolve(
        &self,
        input: View<Self>,
        sequences: &[usize],
        taps: View<Self>,
        bias: Option<View<Self>>,
    ) -> Result<Matrix<Self>>;

    /// The gated delta rule, from a state of zeros in each sequence.
    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>>;

    /// The selective state space, from a state of zeros in each sequence.
    fn state_space(&self, sequences: &[usize], space: &StateSpaceOperands<Self>) -> Result<Matrix<Self>>;

    /// An entry for each whole run of each sequence. They fill its first rows, and its other rows are zero.
    fn pool(&self, sequences: &[usize], pooling: &PoolingOperands<Self>) -> Result<Matrix<Self>>;

    /// Each token's weights for a hyper-connection.
    fn hyper_weights(&self, logits: View<Self>, hyper: &HyperOperands<Self>) -> Result<Matrix<Self>>;

    /// Weighted sums of the `count` streams that lie side by side in each row. That row of `weights` is `[stream, sum]`.
    fn mix_streams(&self, streams: View<Self>, count: usize, weights: View<Self>) -> Result<Matrix<Self>>;

    /// `kind(gates) * values`. A single column of gates serves the whole row.
    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>>;

    /// A clamped SwiGLU: `gate * sigmoid(alpha * gate) * (value + 1)`, on gates in the even columns and values in the
    /// odd ones. Gates are at most `limit`, and values lie within `limit` of zero.
    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>>;

    /// Multiplies by `factor`, then applies `cap * tanh(x / cap)`.
    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<()>;

    /// Chooses and weighs each token's experts, in the form that [`Routes::download`](crate::Routes::download) takes.
    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Matrix<Self>>;

    /// Copies the listed rows.
    fn gather(&self, from: View<Self>, rows: &[usize]) -> Result<Matrix<Self>>;

    /// Adds `factors[i]` times row `i` of `from` to row `rows[i]` of `to`, in the order of `i`.
    fn scatter_add(&self, to: &mut Matrix<Self>, from: View<Self>, rows: &[usize], factors: &[f32]) -> Result<()>;

    /// For each row, the norm of the difference over the norm of `reference`.
    fn distances(&self, reference: View<Self>, other: View<Self>) -> Result<Vec<f32>>;

    /// Sums up one tile of the vocabulary for each token. `targets` are columns, and may lie outside it.
    fn compare_logits(&self, logits: [View<Self>; 2], targets: &[Option<usize>]) -> Result<Vec<LogitSums>>;

    /// Copies `from` over the rows of `to` from `first` on.
    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<()>;

    /// Adds `factor * from`. If that has fewer rows than `to`, they repeat.
    fn add_scaled(&self, to: &mut Matrix<Self>, from: View<Self>, factor: f32) -> Result<()>;

    /// Exchanges the rows and the columns of each matrix.
    fn transpose(&self, from: View<Self>, count: usize) -> Result<Matrix<Self>>;

    /// Multiplies each row, or each column, by its factor. Several times as many factors as columns are for a stack.
    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<()>;

    /// A column with each row's sum of squares.
    fn row_squares(&self, from: View<Self>) -> Result<Matrix<Self>>;

    /// Adds the sums of squares of each matrix's columns to a row of `to`, from the first on.
    fn add_column_squares(&self, to: &mut Matrix<Self>, from: View<Self>, count: usize) -> Result<()>;

    /// Raises a single value to the largest magnitude in `from`.
    fn raise_peak(&self, peak: &mut Matrix<Self>, from: View<Self>) -> Result<()>;

    /// Adds `factor * left^T * right` to each of the first `count` matrices of `to`. If `left` has the rows of only one
    /// matrix of `right`, it serves them all.
    fn cross(&self, to: &mut Matrix<Self>, operands: [View<Self>; 2], count: usize, factor: f32) -> Result<()>;

    /// Adds `rows^T * rows` to the upper triangle of each of the first `count` matrices of `to`. The rest is undefined
    /// until [`Self::mirror`].
    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>, count: usize) -> Result<()>;

    /// Copies the upper triangle to the lower, in a stack of squares.
    fn mirror(&self, squares: &mut Matrix<Self>) -> Result<()>;

    /// A row for the diagonal of each of a stack of squares.
    fn diagonals(&self, squares: View<Self>) -> Result<Matrix<Self>>;

    /// Puts the rows and the columns of each of a stack of squares in an order of its own, and then adds to its diagonal.
    /// Both lists have an entry for each row of the result. `order` counts within a square.
    fn reorder(&self, squares: View<Self>, order: &[usize], added: &[f32]) -> Result<Matrix<Self>>;

    /// Replaces each of a stack of symmetric matrices by its upper Cholesky factor `U`, where the matrix is `U^T * U`.
    /// One that is not positive definite gets a NaN on its diagonal.
    fn factor(&self, squares: &mut Matrix<Self>) -> Result<()>;

    /// Multiplies each matrix of a stack by the inverse of its `factor^T * factor`.
    fn solve(&self, factors: View<Self>, columns: &mut Matrix<Self>) -> Result<()>;

    /// For weights that are held `[in, out]`, each output's scale for each group of inputs. In a four-bit format, that
    /// is the candidate with the least squared error when inputs count by `importance`.
    fn choose_scales(
        &self,
        weights: View<Self>,
        count: usize,
        importance: &[f32],
        rounding: Rounding,
    ) -> Result<Matrix<Self>>;

    /// Quantizes a stack of weights with GPTQ, and gives the dequantized values. They are off their grid by f32's rounding.
    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>>;

    /// The nearest codes of a weight that is `[out, in]`, under scales that are `[out, group]`.
    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>>;

    /// A block whose content is undefined.
    fn allocate_block(&self, bytes: usize, place: BlockPlace) -> Result<Self::Block>;

    /// A block on the device with this content.
    fn upload_block(&self, bytes: &[u8]) -> Result<Self::Block>;

    /// The content of a block on the device, which may be padded.
    fn download_block(&self, block: &Self::Block) -> Result<Vec<u8>>;

    /// Copies runs of rows out of their blocks, one below another.
    fn read_rows(&self, runs: &[(&Self::Block, Range<usize>)], format: RowFormat) -> Result<Matrix<Self>>;

    /// Copies the rows of `from` over runs of rows in blocks.
    fn write_rows(
        &self,
        runs: &mut [(&mut Self::Block, Range<usize>)],
        format: RowFormat,
        from: View<Self>,
    ) -> Result<()>;

    /// [`Self::gather`], from rows of f32 in blocks.
    fn gather_rows(&self, blocks: &[&Self::Block], rows: &[RowPlace], columns: usize) -> Result<Matrix<Self>>;

    /// [`Self::scatter_add`], to rows of f32 in blocks.
    fn add_to_rows(
        &self,
        blocks: &mut [&mut Self::Block],
        from: View<Self>,
        rows: &[RowPlace],
        factors: &[f32],
    ) -> Result<()>;
}
