//! The weights on the fullest rank of each pipeline stage, as the engines' loaders allocate them.

use std::ops::Range;

use narrowcast_arch::{Architecture, Family, Part, Role, Split};
use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP};
use narrowcast_plan::{Engine, Outline, Parallel, VOCAB_PADDING};
use narrowcast_weights::Weight;

use crate::gpu::Gpu;

/// One rank of a pipeline stage.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stage {
    pub layers: Range<usize>,
    /// All of its parameters.
    pub loaded: u64,
    /// Those of routed experts.
    pub routed: u64,
    /// Those that a step of decoding does not read: towers, and an embedding that is not also the head.
    pub idle: u64,
    /// What the engine adds after loading.
    pub widened: u64,
}

/// The tensors that an engine loads, with the first of a layer's experts standing for them all.
pub(crate) struct Ranks<'a> {
    architecture: &'a Architecture,
    tensors: Vec<(&'a Weight, Option<Format>)>,
}

/// One split, on one kind of GPU.
#[derive(Clone, Copy)]
pub(crate) struct Placement<'a> {
    pub engine: Engine,
    pub gpu: &'a Gpu,
    pub parallel: Parallel,
    pub pp: usize,
}

impl<'a> Ranks<'a> {
    pub fn new(outline: &Outline<'a>, architecture: &'a Architecture) -> Self {
        let is_loaded = |(Weight { spec, .. }, _): &(&Weight, _)| {
            let is_spare =
                matches!(spec.role, Role::KvScale | Role::Other) || (spec.role == Role::Head && architecture.tied);
            !is_spare && !spec.site.draft && spec.site.expert.unwrap_or(0) == 0
        };
        let formats = outline.actions.iter().map(|action| action.format());
        Self { architecture, tensors: outline.model.weights.iter().zip(formats).filter(is_loaded).collect() }
    }

    pub fn stages(&self, placement: Placement) -> Vec<Stage> {
        let (mut stages, last) = (self.divide_layers(placement), placement.pp - 1);
        let routed_format =
            self.tensors.iter().find(|(weight, _)| weight.spec.site.expert.is_some()).and_then(|(_, format)| *format);
        for &(weight, format) in &self.tensors {
            let (role, tied) = (weight.spec.role, self.architecture.tied);
            let [loaded, widened] = match role.is_routed() {
                true => self.expert_bytes(placement, weight, format, routed_format),
                false => self.bytes(placement, weight, format),
            };
            let own = match (role, weight.spec.site.layer) {
                (Role::Vision | Role::Embedding, _) => 0,
                (_, Some(layer)) => stages.partition_point(|stage| stage.layers.end <= layer),
                (_, None) => last,
            };
            let copy = (role == Role::Embedding && tied && last > 0).then_some(last);
            for place in [own].into_iter().chain(copy) {
                let stage = &mut stages[place];
                (stage.loaded, stage.widened) = (stage.loaded + loaded, stage.widened + widened);
                stage.routed += if role.is_routed() { loaded } else { 0 };
                stage.idle += if role == Role::Vision || (role == Role::Embedding && !(tied && place == last)) {
                    loaded
                } else {
                    0
                };
            }
        }
        stages
    }

    /// What all ranks together hold at least.
    pub fn least_bytes(&self, gpu: &Gpu, engine: Engine) -> u64 {
        self.stages(Placement { engine, gpu, parallel: Parallel::ONE, pp: 1 })[0].loaded
    }

    /// Layers that are left over go to the late stages: in vLLM, those before the last, which has the head.
    fn divide_layers(&self, Placement { engine, pp, .. }: Placement) -> Vec<Stage> {
        let (layers, end) = (self.architecture.layers, if engine == Engine::Vllm { pp - 1 } else { pp });
        let start = |stage: usize| stage * (layers / pp) + stage.min(end).saturating_sub(end - layers % pp);
        (0..pp).map(|stage| Stage { layers: start(stage)..start(stage + 1), ..Stage::default() }).collect()
    }

    fn bytes(&self, placement: Placement, weight: &Weight, format: Option<Format>) -> [u64; 2] {
        let (spec, [rows, columns]) = (&weight.spec, weight.matrix());
        let ways = placement.parallel.ways(placement.engine, spec.role, self.architecture.experts.is_some());
        let in_tower = |modules: &[&str]| modules.iter().any(|module| spec.name.contains(module));
        let shape = match (spec.role, spec.role.split()) {
            (Role::Embedding | Role::Head, _) => [rows.next_multiple_of(VOCAB_PADDING).div_ceil(ways), columns],
            (Role::Key | Role::Value, _) => [rows.div_ceil(ways.min(self.architecture.attention.kv_heads)), columns],
            (Role::Sinks | Role::DeltaGates | Role::DeltaState, _) | (_, Some(Split::Rows)) => {
                [rows.div_ceil(ways), columns]
            }
            (_, Some(Split::Columns)) => [rows, columns.div_ceil(ways)],
            (Role::Vision, _) if in_tower(&[".q_proj.", ".k_proj.", ".v_proj.", ".fc1."]) => {
                [rows.div_ceil(ways), columns]
            }
            (Role::Vision, _) if in_tower(&[".out_proj.", ".fc2."]) => [rows, columns.div_ceil(ways)],
            _ => [rows, columns],
        };
        if matches!(spec.part, Part::ChoiceBias | Part::Decay) || spec.name.contains(".indexer.k_norm.") {
            return [4 * shape[0] as u64, 0];
        }
        let [loaded, widened] = stored(placement.gpu, shape, format, FP8_BLOCK);
        // Engines run these two from a BF16 copy.
        let is_decoded = spec.role == Role::KvExpand || (spec.role == Role::IndexerKey && format.is_some());
        [loaded, widened + if is_decoded { 2 * (shape[0] * shape[1]) as u64 } else { 0 }]
    }

    fn expert_bytes(
        &self,
        placement: Placement,
        weight: &Weight,
        format: Option<Format>,
        routed: Option<Format>,
    ) -> [u64; 2] {
        let Placement { engine, gpu, parallel: Parallel { tp, ep, .. }, .. } = placement;
        let experts = self.architecture.experts.as_ref().expect("a model with an expert has experts");
        let (mut width, mut hidden) = (experts.width.div_ceil(tp / ep), self.architecture.hidden);
        if self.architecture.family == Family::GptOss && routed.is_some() {
            // The tiles of the kernel that each GPU gets: AMD's, Triton's, and Marlin's or TensorRT-LLM's.
            let [across, down] = match () {
                () if gpu.amd => [256, 256],
                () if gpu.is_hopper() && engine == Engine::Vllm => [2 * MX_GROUP, 1],
                () => [128, 256],
            };
            (width, hidden) = (width.next_multiple_of(across), hidden.next_multiple_of(down));
        }
        let [rows, columns] = match weight.spec.role {
            Role::ExpertDown => [hidden, width],
            Role::ExpertGateUp => [2 * width, hidden],
            _ => [width, hidden],
        };
        // A slice that cuts an FP8 block gets its scales repeated onto finer ones.
        let block = [FP8_BLOCK, 64, 32].into_iter().find(|block| width % block == 0).unwrap_or(FP8_BLOCK);
        let shape = if weight.spec.part == Part::Bias { [rows, 1] } else { [rows, columns] };
        stored(gpu, shape, format, block).map(|bytes| bytes * experts.count.div_ceil(ep) as u64)
    }
}

/// A matrix's bytes as loaded, and what is added to them.
fn stored(gpu: &Gpu, [rows, columns]: [usize; 2], format: Option<Format>, block: usize) -> [u64; 2] {
    let sizes = match format {
        None => [2 * rows * columns, 0],
        // Without FP8 arithmetic, Marlin serves, and it wants a 16-bit scale for each row of each block.
        Some(Format::Fp8Block) => {
            let (scales, across) = (4 * rows.div_ceil(block), columns.div_ceil(block));
            [
                rows * columns + scales * across,
                if gpu.capability() < 8.9 { (2 * rows).saturating_sub(scales) * across } else { 0 },
            ]
        }
        Some(format) => [format.code_bytes(rows, columns) + format.scale_bytes(rows, columns), 0],
    };
    sizes.map(|bytes| bytes as u64)
}
