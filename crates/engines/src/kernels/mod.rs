//! What a server does after loading: the kernel that it runs each kind of layer with, on each generation of GPU.
//!
//! Each server's `kernels.rs` is its half of that table, and `entry` says what a cell holds. Verdicts, launch commands,
//! the bytes on a rank and `verify`'s rounding of inputs all come from it.

pub(crate) mod entry;
pub(crate) mod findings;

use narrowcast_arch::Role;
use narrowcast_codec::{Format, Rounding};
use narrowcast_weights::{QuantizationConfig, Weight};

use self::entry::{Kernel, LayerKind};
use crate::outline::{Outline, judged_as};
use crate::{Cluster, Engine, Generation};

impl Outline<'_> {
    /// How an engine rounds the input of a stored matrix, when it is started with its verdict's flags.
    pub fn input_rounding(&self, engine: Engine, cluster: Cluster, weight: &Weight) -> Option<Rounding> {
        // Engines decode the indexer's key projection at load.
        let format = weight.format.filter(|_| weight.spec.role != Role::IndexerKey)?;
        let declared = || QuantizationConfig::input_rounding(self.model.quantization.as_ref(), format);
        let kind = LayerKind { format: judged_as(format), is_routed: weight.spec.role.is_routed() };
        match self.kernel(engine, cluster, kind) {
            Some(kernel) if kind.format == format => kernel.inputs,
            // The table has only the nearest format, which tells whether inputs are rounded at all.
            Some(kernel) => kernel.inputs.and_then(|_| declared()),
            None => declared(),
        }
    }

    /// The flags that select those kernels, or why some layer has none.
    pub fn kernel_flags(&self, engine: Engine, cluster: Cluster) -> Result<Vec<&'static str>, String> {
        if let Some(reason) = self.missing_kernel(engine, cluster.generation) {
            return Err(reason);
        }
        let kernels = self.layer_kinds.iter().filter_map(|&kind| self.kernel(engine, cluster, kind));
        Ok(kernels.filter_map(|kernel| Some(kernel.flag?.text)).collect())
    }

    /// Why an engine cannot run it on a generation of GPU, however it is split.
    pub fn missing_kernel(&self, engine: Engine, generation: Generation) -> Option<String> {
        let findings = findings::findings(engine.server()?, self.case(engine, Cluster { generation, ..Cluster::ONE }));
        findings.into_iter().find(|finding| !finding.status.is_usable()).map(|finding| finding.reason)
    }

    /// Whether a rank's slice of an expert cuts FP8 blocks, which rules out the fastest kernels.
    pub fn cuts_blocks(&self, engine: Engine, cluster: Cluster) -> bool {
        cluster.parallel.expert_slices() > 1 && self.case(engine, cluster).cuts_expert_blocks()
    }

    /// `None` if the engine is no server, or has no kernel that is known.
    pub(crate) fn kernel(&self, engine: Engine, cluster: Cluster, kind: LayerKind) -> Option<Kernel> {
        engine.server()?.kernel(self.case(engine, cluster), kind).ok()
    }

    /// Whether any layer but a routed expert has this format.
    pub(crate) fn dense_layers_use(&self, format: Format) -> bool {
        self.layer_kinds.contains(&LayerKind { format, is_routed: false })
    }
}
