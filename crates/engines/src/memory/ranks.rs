//! The weights on the fullest rank of each pipeline stage, as the servers' loaders allocate them.

use std::ops::Range;

use narrowcast_arch::{Architecture, Experts, Parameter, Role, Split};
use narrowcast_codec::{FP8_BLOCK, Format};
use narrowcast_weights::Weight;

use super::deployment::Deployment;
use super::gpu::GpuModel;
use crate::kernels::entry::{HeldAs, Kernel, LayerKind, finer_block};
use crate::outline::Outline;
use crate::{Engine, ExpertCopies, Parallel, VOCAB_PADDING};

const BF16_BYTES: usize = 2;

/// One rank of a pipeline stage.
#[derive(Clone, Debug, Default)]
pub struct PipelineStage {
    /// Its layers.
    pub layers: Range<usize>,
    /// The bytes of all its parameters.
    pub loaded: u64,
    /// Those of routed experts.
    pub routed: u64,
    /// Those that a step of decoding does not read: towers, and an embedding that is not also the head.
    pub idle: u64,
    /// What the engine adds after loading.
    pub widened: u64,
    /// The share of that which is routed experts'.
    pub routed_widened: u64,
}

/// The tensors that an engine loads, with the first of a layer's experts standing for them all.
pub struct RankWeights<'a> {
    outline: &'a Outline<'a>,
    architecture: &'a Architecture,
    tensors: Vec<(&'a Weight, Option<Format>)>,
}

/// A tensor's bytes on a rank.
struct Held {
    loaded: usize,
    /// What is added after loading.
    widened: usize,
}

impl<'a> RankWeights<'a> {
    /// For a model of a known family.
    pub fn new(outline: &'a Outline<'a>, architecture: &'a Architecture) -> Self {
        let is_loaded = |(Weight { spec, .. }, _): &(&Weight, _)| {
            let is_spare = matches!(spec.role, Role::KvScale | Role::Other) || spec.optional;
            !is_spare && !spec.site.draft && spec.site.expert.unwrap_or(0) == 0
        };
        let tensors = outline.model.weights.iter().zip(outline.formats.iter().copied()).filter(is_loaded).collect();
        Self { outline, architecture, tensors }
    }

    /// What the fullest rank of each stage holds.
    pub fn stages(&self, deployment: Deployment) -> Vec<PipelineStage> {
        let mut stages = self.divide_layers(deployment);
        let last = deployment.pp - 1;
        let tied = self.architecture.tied;
        let kernel_of =
            |&kind: &LayerKind| Some((kind, self.outline.kernel(deployment.engine, deployment.cluster(), kind)?));
        let kernels: Vec<_> = self.outline.layer_kinds.iter().filter_map(kernel_of).collect();
        for &(weight, format) in &self.tensors {
            let role = weight.spec.role;
            // A bias of the experts is padded with them.
            let down = || self.outline.find(weight.spec.site.layer, Role::ExpertDown)?.format;
            let kind = if role.is_routed() { format.or_else(down) } else { format }
                .map(|format| LayerKind { format, is_routed: role.is_routed() });
            let kernel = kernels.iter().find(|(own, _)| Some(*own) == kind).map(|(_, kernel)| kernel);
            let held = match self.architecture.experts().filter(|_| role.is_routed()) {
                Some(experts) => expert_bytes(weight, format, kernel, self.expert_shape(deployment, experts, kernel)),
                None => self.bytes(deployment, weight, format, kernel),
            };
            let own = match (role, weight.spec.site.layer) {
                (Role::Vision | Role::Embedding | Role::PerLayerEmbedding | Role::PerLayerProjection, _) => 0,
                (_, Some(layer)) => stages.partition_point(|stage| stage.layers.end <= layer),
                (_, None) => last,
            };
            let copy_as_head = (role == Role::Embedding && tied && last > 0).then_some(last);
            for place in [own].into_iter().chain(copy_as_head) {
                let stage = &mut stages[place];
                let loaded = held.loaded as u64;
                stage.loaded += loaded;
                stage.widened += held.widened as u64;
                let is_head = tied && place == last;
                if role.is_routed() {
                    stage.routed += loaded;
                    stage.routed_widened += held.widened as u64;
                } else if matches!(role, Role::Vision | Role::PerLayerEmbedding)
                    || (role == Role::Embedding && !is_head)
                {
                    stage.idle += loaded;
                }
            }
        }
        stages
    }

    /// What all ranks together hold at least.
    pub fn min_total_bytes(&self, gpu: &GpuModel, engine: Engine) -> u64 {
        self.stages(Deployment { engine, gpu, parallel: Parallel::ONE, pp: 1, copies: ExpertCopies::None })[0].loaded
    }

    /// Layers that are left over go to the late stages.
    fn divide_layers(&self, deployment: Deployment) -> Vec<PipelineStage> {
        let layers = self.architecture.layers.len();
        let pp = deployment.pp;
        let end = deployment.server().end_of_longer_stages(pp);
        let first_longer = end - layers % pp;
        let start = |stage: usize| stage * (layers / pp) + stage.min(end).saturating_sub(first_longer);
        (0..pp).map(|stage| PipelineStage { layers: start(stage)..start(stage + 1), ..Default::default() }).collect()
    }

    fn bytes(&self, deployment: Deployment, weight: &Weight, format: Option<Format>, kernel: Option<&Kernel>) -> Held {
        let spec = &weight.spec;
        let [rows, columns] = weight.matrix();
        let has_experts = self.architecture.experts().is_some();
        let ways = deployment.server().ranks_dividing(spec.role, deployment.parallel, has_experts);
        let segments = self.outline.row_segments(spec.site, spec.role, spec.parameter);
        let shape = match (spec.role, self.outline.split_of(spec)) {
            (Role::Embedding | Role::PerLayerEmbedding | Role::Head, _) => {
                [rows.next_multiple_of(VOCAB_PADDING).div_ceil(ways), columns]
            }
            (Role::Key | Role::Value, _) => {
                let kv_heads = self.outline.attention_heads(spec.site.layer).map_or(ways, |[_, kv_heads]| kv_heads);
                let is_also_value = self.outline.attention(spec.site.layer).is_some_and(|own| own.keys_are_values);
                [rows.div_ceil(ways.min(kv_heads)) * (1 + usize::from(is_also_value)), columns]
            }
            (Role::QueryKeyValue | Role::MambaInput | Role::Norm, _) if segments.is_some() => {
                [segments.iter().flatten().map(|segment| segment.rows.div_ceil(segment.ways(ways))).sum(), columns]
            }
            (role, _) if role.is_recurrent_parameter() => [rows.div_ceil(ways), columns],
            (Role::Sinks, _) | (_, Some(Split::Rows)) => [rows.div_ceil(ways), columns],
            (_, Some(Split::Columns)) => [rows, columns.div_ceil(ways)],
            _ => [rows, columns],
        };
        let has_f32_routers = self.outline.model.family.is_some_and(|family| family.has_f32_routers);
        let is_held_as_f32 = (spec.role == Role::Router && has_f32_routers)
            || matches!(
                spec.parameter,
                Parameter::ChoiceBias
                    | Parameter::Decay
                    | Parameter::PositionBias
                    | Parameter::Hyper(..)
                    | Parameter::ExpertTable
            )
            || spec.name.contains(".indexer.k_norm.");
        if is_held_as_f32 {
            return Held { loaded: size_of::<f32>() * shape[0] * shape[1], widened: 0 };
        }
        let mut held = matrix_bytes(shape, format, kernel, FP8_BLOCK);
        // Engines run these two from a BF16 copy.
        if spec.role == Role::KvExpand || (spec.role == Role::IndexerKey && format.is_some()) {
            held.widened += BF16_BYTES * shape[0] * shape[1];
        }
        held
    }

    fn expert_shape(&self, deployment: Deployment, experts: &Experts, kernel: Option<&Kernel>) -> ExpertShape {
        let slots = experts.count + self.outline.expert_copies(deployment.engine, deployment.cluster());
        let slice = experts.mlp.width.div_ceil(deployment.parallel.expert_slices());
        let hidden = experts.hidden(self.architecture.hidden);
        let [width, hidden] = kernel.map_or([slice, hidden], |kernel| kernel.padded(slice, hidden));
        ExpertShape { count: slots.div_ceil(deployment.parallel.ep), width, hidden }
    }
}

/// A layer's experts on one rank, with any padding.
#[derive(Clone, Copy)]
struct ExpertShape {
    count: usize,
    width: usize,
    hidden: usize,
}

fn expert_bytes(weight: &Weight, format: Option<Format>, kernel: Option<&Kernel>, shape: ExpertShape) -> Held {
    let ExpertShape { count, width, hidden } = shape;
    let [rows, columns] = match weight.spec.role {
        Role::ExpertDown => [hidden, width],
        Role::ExpertGateUp => [2 * width, hidden],
        _ => [width, hidden],
    };
    let columns = if weight.spec.parameter == Parameter::Bias { 1 } else { columns };
    let each = matrix_bytes([rows, columns], format, kernel, finer_block(width));
    Held { loaded: count * each.loaded, widened: count * each.widened }
}

fn matrix_bytes(
    [rows, columns]: [usize; 2],
    format: Option<Format>,
    kernel: Option<&Kernel>,
    fp8_block: usize,
) -> Held {
    let as_bf16 = BF16_BYTES * rows * columns;
    let Some(format) = format else { return Held { loaded: as_bf16, widened: 0 } };
    let format = if format == Format::Fp8Block { Format::fp8_in_blocks([fp8_block; 2]) } else { format };
    let code_bytes = format.code_bytes(rows, columns);
    let loaded = code_bytes + format.scale_bytes(rows, columns);
    let served = match kernel.map_or(HeldAs::Stored, |kernel| kernel.held) {
        HeldAs::Stored => loaded,
        HeldAs::WithRowScales => code_bytes + BF16_BYTES * rows * columns.div_ceil(fp8_block),
        HeldAs::Bf16 => as_bf16,
    };
    Held { loaded, widened: served.saturating_sub(loaded) }
}
