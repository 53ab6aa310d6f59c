//! What a device must be able to do.

use narrowcast_codec::{Format, Rounding, ScaleRule, Stored};

use crate::{
    AttentionOperands, Axis, BackendTypes, DeltaRuleOperands, Error, Gate, GptqProblem, LogitSums, Matrix,
    Normalization, Product, Rotation, RouterOperands, Routes, View,
};

type Result<T> = std::result::Result<T, Error>;

/// What a device with memory of its own offers and costs.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// For matrices, beside its own temporaries and staged weights.
    pub device_bytes: usize,
    /// What its driver takes of the host's memory.
    pub host_bytes: usize,
}

/// A device. Shapes that do not fit together are a bug in the caller, and panic. NaN is passed on.
pub trait Backend: BackendTypes + Sized + Sync {
    /// How many tokens, or rows of a weight, keep it busy.
    const BATCH_TOKENS: usize;

    /// `None` if its matrices are in the host's memory.
    fn device_memory(&self) -> Option<DeviceMemory>;

    /// Sends a whole weight ahead of its use. `None` if it does not fit, or nothing to gain.
    fn stage(&self, stored: &Stored) -> Result<Option<Self::Staged>>;

    /// A matrix of zeros.
    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>>;

    /// Takes row-major values to the device.
    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>>;

    /// Brings values back, row-major.
    fn download(&self, from: View<Self>) -> Result<Vec<f32>>;

    /// The values of stored rows.
    fn decode(&self, stored: &Stored) -> Result<Matrix<Self>>;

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

    /// A causal convolution of each channel over time, then SiLU. `taps` is one row of `[channel, tap]`.
    fn convolve(&self, input: View<Self>, sequences: &[usize], taps: View<Self>) -> Result<Matrix<Self>>;

    /// The gated delta rule, from a state of zeros in each sequence.
    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>>;

    /// `kind(gates) * values`. A single column of gates serves the whole row.
    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>>;

    /// A clamped SwiGLU: `gate * sigmoid(alpha * gate) * (value + 1)`, on gates in the even columns and values in the
    /// odd ones. Gates are at most `limit`, and values lie within `limit` of zero.
    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>>;

    /// Multiplies by `factor`, then applies `cap * tanh(x / cap)`.
    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<()>;

    /// Chooses and weighs each token's experts. The host needs the choice, to fetch their weights.
    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Routes>;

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

    /// Exchanges rows and columns.
    fn transpose(&self, from: View<Self>) -> Result<Matrix<Self>>;

    /// Multiplies each row, or each column, by its factor.
    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<()>;

    /// The sum of squares of each row, or of each column.
    fn squares(&self, from: View<Self>, axis: Axis) -> Result<Vec<f32>>;

    /// The largest magnitude.
    fn peak(&self, from: View<Self>) -> Result<f32>;

    /// Adds `factor * left^T * right`.
    fn cross(&self, to: &mut Matrix<Self>, left: View<Self>, right: View<Self>, factor: f32) -> Result<()>;

    /// Adds `rows^T * rows` to the upper triangle. The rest is undefined until [`Self::mirror`].
    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>) -> Result<()>;

    /// Copies the upper triangle to the lower.
    fn mirror(&self, square: &mut Matrix<Self>) -> Result<()>;

    /// Adds to the diagonal.
    fn add_diagonal(&self, square: &mut Matrix<Self>, values: &[f32]) -> Result<()>;

    /// Replaces a symmetric matrix by its upper Cholesky factor `U`, where the matrix is `U^T * U`. False if it is not
    /// positive definite.
    fn factor(&self, square: &mut Matrix<Self>) -> Result<bool>;

    /// Multiplies by the inverse of `factor^T * factor`.
    fn solve(&self, factor: View<Self>, columns: &mut Matrix<Self>) -> Result<()>;

    /// For a weight that is held `[in, out]`, each output's scale for each group of inputs. An MXFP4 scale is the
    /// one, of the three nearest powers of two, with the least squared error when inputs count by `importance`.
    fn choose_scales(
        &self,
        weight: View<Self>,
        importance: &[f32],
        format: Format,
        rule: ScaleRule,
    ) -> Result<Matrix<Self>>;

    /// Quantizes a weight with GPTQ, and gives the dequantized values. They are off their grid by f32's rounding.
    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>>;

    /// The nearest codes of a weight that is `[out, in]`, under scales that are `[out, group]`.
    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>>;
}
