//! Compressed attention's first output projection, each of whose groups of rows reads its own heads.

use narrowcast_arch::{CompressedAttention, Role};
use narrowcast_codec::Rounding;
use narrowcast_compute::{Axis, Backend};
use narrowcast_decoder::ActivationStore;

use super::context::{LayerCalibration, QUANTIZED};
use super::norm_output::BranchInputs;
use super::smooth::OutputSmoothing;
use super::stack::{ChunkTokens, Stack};
use crate::gptq::{Hessians, SmoothedWeight, Solver};
use crate::smoothing::Rescaling;
use crate::{Error, Phase, Treatment};

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Rounds each group by the Hessian of what the quantized heads give it.
    pub(super) fn calibrate_grouped(
        &self,
        stack: &Stack,
        attention: &CompressedAttention,
        inputs: &BranchInputs<B>,
        stream: &ActivationStore<B>,
        smoothing: &OutputSmoothing,
    ) -> Result<(), Error> {
        let matrix = self.matrices(stack, Role::GroupedOutput)[0];
        let (Treatment::Quantize(format, rule), true) = (matrix.treatment, matrix.uses_gptq()) else { return Ok(()) };
        self.begin(Phase::QuantizedPass);
        let backend = self.backend;
        let width = attention.group_width();
        let mut sums = (0..attention.groups).map(|_| backend.zeros(width, width)).collect::<Result<Vec<_>, _>>()?;
        self.with_staged(QUANTIZED, stack, &self.input_roles(stack), || {
            for chunk in &stack.chunks {
                let ChunkTokens::Sequences(batch) = &chunk.tokens else {
                    unreachable!("a mixer takes whole sequences")
                };
                let input = self.input(QUANTIZED, chunk, inputs.norm, stream)?;
                let mut heads = self.layers[QUANTIZED].compressed_heads(attention, input.view(), &batch.lengths)?;
                backend.rescale(&mut heads, Axis::Rows, &chunk.row_weights(inputs))?;
                for (group, sum) in sums.iter_mut().enumerate() {
                    backend.gram(sum, heads.view().columns(group * width, width), 1)?;
                }
            }
            Ok(())
        })?;
        sums.iter_mut().try_for_each(|sum| backend.mirror(sum))?;

        self.begin(Phase::Gptq);
        let tokens = [self.ids.len()];
        let hessians = Vec::from_iter(sums.iter().map(|sum| Hessians { matrices: sum.view(), tokens: &tokens }));
        let rescaling = Rescaling { rows: smoothing.rows_of(Role::GroupedOutput), columns: &[] };
        let smoothed = SmoothedWeight { weight: matrix.weight, rescaling };
        let fallback =
            Solver::new(backend, self.setup, None).quantize_groups(smoothed, Rounding { format, rule }, &hessians)?;
        self.record_rounded(matrix.weight, fallback);
        Ok(())
    }
}
