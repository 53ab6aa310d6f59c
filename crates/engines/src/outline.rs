//! The little that engine rules need to know about a checkpoint, planned or stored.

use narrowcast_arch::{Attention, ExpertStorage, Mixer, Parameter, Role, RowSegment, Site, Split, TensorSpec};
use narrowcast_codec::Format;
use narrowcast_weights::{Convention, KvScaleName, Model};

use crate::kernels::entry::LayerKind;
use crate::verdict::Finding;
use crate::{Engine, Parallel, settings};

/// A checkpoint's formats and its convention, without the names and shards of a plan.
pub struct Outline<'a> {
    /// The model, or the source that it is to be made from.
    pub model: &'a Model<'a>,
    /// For each of its weights, the format, if it is quantized.
    pub formats: Vec<Option<Format>>,
    /// How the quantized ones are named and declared.
    pub convention: Convention,
    /// The linear layers that may be quantized, and the embedding and the head if they are. The first of a layer's
    /// experts stands for them all.
    pub linears: Vec<Linear<'a>>,
    /// Routed experts in a layer. That is 0 for a dense model.
    pub experts: usize,
    /// Set if experts are stacked where their family is not always so.
    pub stacks: Option<Stacks>,
    /// The name of the KV-cache scales, if it has any.
    pub kv_scales: Option<KvScaleName>,
    /// Whether some of its FP8 blocks are known to have scales that are not powers of two.
    pub has_float_block_scales: bool,
    /// The ranks that it is in vLLM's rank files for, if it is.
    pub(crate) rank_files: Option<Parallel>,
    /// Why such files cannot hold it.
    pub(crate) rank_file_problem: Option<String>,
    /// The kinds of quantized layer that its decoder has.
    pub(crate) layer_kinds: Vec<LayerKind>,
    pub(crate) fp8_inputs: Fp8Inputs,
    /// Whether the inputs of its NVFP4 layers are declared as NVFP4 too.
    pub has_nvfp4_inputs: bool,
    pub(crate) head: Head,
    /// The engines that the config makes stop, each with its key.
    pub(crate) stops: Vec<(Engine, &'static str)>,
    /// What holds on any cluster: about its settings and, after an audit, about its tensors.
    pub(crate) settled: Vec<(Engine, Finding)>,
}

/// Which layers a config declares FP8 inputs for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8Inputs {
    pub of_fp8: bool,
    pub of_dense_mxfp4: bool,
    pub of_mxfp4_experts: bool,
}

impl Fp8Inputs {
    /// As in an output.
    const WRITTEN: Self = Self { of_fp8: true, of_dense_mxfp4: false, of_mxfp4_experts: true };
}

/// A linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a> {
    /// Its name, without `.weight`.
    pub module: &'a str,
    /// What it is for.
    pub role: Role,
    /// Where it sits.
    pub site: Site,
    /// Its outputs.
    pub rows: usize,
    /// Its inputs.
    pub columns: usize,
    /// Its format, if it is quantized.
    pub format: Option<Format>,
}

/// How stacks of experts are named.
#[derive(Clone, Copy, Debug)]
pub struct Stacks {
    /// Whether their matrices are `[in, out]`.
    pub are_transposed: bool,
    /// `w13` and `w2`, rather than `gate_up_proj` and `down_proj`.
    pub as_w13: bool,
    /// `_scale`, where the convention would have `_scale_inv`.
    pub bare_scales: bool,
}

/// What gives a checkpoint's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    /// The embedding, which is on disk once.
    Tied,
    /// The embedding, which is on disk under the head's name too.
    TiedCopy,
    /// A matrix of its own.
    Untied,
    /// Nothing: it gives scores or embeddings.
    Absent,
}

impl<'a> Outline<'a> {
    /// With experts one by one.
    pub fn new(model: &'a Model<'a>, formats: Vec<Option<Format>>, convention: Convention) -> Self {
        let mut linears = Vec::new();
        for (weight, &format) in model.weights.iter().zip(&formats) {
            let spec = &weight.spec;
            if (spec.site.expert.unwrap_or(0) == 0 && spec.is_quantizable())
                || (spec.spans_vocabulary() && format.is_some())
            {
                let [rows, columns] = weight.matrix();
                linears.push(Linear { module: spec.module(), role: spec.role, site: spec.site, rows, columns, format });
            }
        }
        let head = match model.outside_layers(Role::Head) {
            _ if model.has_other_head() => Head::Absent,
            _ if !model.is_tied() => Head::Untied,
            Some(_) => Head::TiedCopy,
            None => Head::Tied,
        };
        let of_engine = |engine| settings::findings(model, engine).into_iter().map(move |finding| (engine, finding));
        Self {
            model,
            formats,
            convention,
            has_float_block_scales: false,
            rank_files: None,
            rank_file_problem: None,
            layer_kinds: layer_kinds(&linears),
            fp8_inputs: Fp8Inputs::WRITTEN,
            has_nvfp4_inputs: false,
            linears,
            experts: model.expert_count(),
            stacks: None,
            kv_scales: model.kv_scale_name(),
            head,
            stops: Vec::new(),
            settled: Engine::ALL.into_iter().flat_map(of_engine).collect(),
        }
    }

    /// The linear layers of routed experts.
    pub fn routed(&self) -> impl Iterator<Item = &Linear<'a>> {
        self.linears.iter().filter(|linear| linear.role.is_routed())
    }

    /// Whether any layer has this format.
    pub fn uses(&self, format: Format) -> bool {
        self.linears.iter().any(|linear| linear.format == Some(format))
    }

    /// Whether any layer of this role is quantized.
    pub fn quantizes(&self, role: Role) -> bool {
        self.linears.iter().any(|linear| linear.role == role && linear.format.is_some())
    }

    /// The formats that its layers have, from the end of the table.
    pub fn formats_used(&self) -> Vec<Format> {
        Format::written().rev().filter(|&format| self.uses(format)).collect()
    }

    /// Whether any routed expert has this format.
    pub fn experts_use(&self, format: Format) -> bool {
        self.routed().any(|linear| linear.format == Some(format))
    }

    pub(crate) fn find(&self, layer: Option<usize>, role: Role) -> Option<&Linear<'a>> {
        self.linears.iter().find(|linear| linear.site.layer == layer && linear.role == role)
    }

    pub(crate) fn has_sparse_attention(&self) -> bool {
        self.model.architecture.iter().flat_map(|known| known.mixers()).any(|mixer| mixer.indexer().is_some())
    }

    /// Whether each expert has tensors of its own, in files that every rank opens.
    pub(crate) fn has_experts_one_by_one(&self) -> bool {
        self.stacks.is_none()
            && self.rank_files.is_none()
            && match self.model.family.map_or(ExpertStorage::OneByOne, |family| family.expert_storage) {
                ExpertStorage::OneByOne | ExpertStorage::StackedUnlessAnyIsQuantized { .. } => true,
                ExpertStorage::StackedUnlessQuantized(_) => !self.has_unquantized_experts(),
                ExpertStorage::StackedAndTransposed => false,
            }
    }

    /// Whether the experts of the decoder layers are all unquantized.
    pub fn has_unquantized_experts(&self) -> bool {
        self.routed().all(|linear| linear.format.is_none() || linear.site.draft)
    }

    /// The runs of a tensor's rows that ranks divide one by one, where its role does not tell.
    pub(crate) fn row_segments(&self, site: Site, role: Role, parameter: Parameter) -> Option<Vec<RowSegment>> {
        self.model.architecture.as_ref()?.layers.get(site.layer?)?.row_segments(role, parameter)
    }

    /// How ranks divide a tensor, if it is a linear layer's, in the text model or in the tower.
    pub(crate) fn split_of(&self, spec: &TensorSpec) -> Option<Split> {
        match spec.role {
            Role::Vision => self.model.architecture.as_ref()?.vision_tower?.split(&spec.name),
            role => role.split(),
        }
    }

    /// Into how many parts so many ranks cut a layer that is no routed expert. They copy a KV head, and never cut one.
    pub(crate) fn ways_dividing(&self, linear: &Linear, ranks: usize) -> usize {
        match linear.role.split() {
            None | Some(Split::Whole) => 1,
            Some(Split::Rows) if matches!(linear.role, Role::Key | Role::Value) => {
                self.attention_heads(linear.site.layer).map_or(ranks, |[_, kv_heads]| ranks.min(kv_heads))
            }
            Some(Split::Rows | Split::Columns) => ranks,
        }
    }

    /// A layer's mixer, if that is plain attention.
    pub(crate) fn attention(&self, layer: Option<usize>) -> Option<&Attention> {
        match self.model.architecture.as_ref()?.layers.get(layer?)?.mixer()? {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    /// The query heads and the KV heads of a layer's attention. An unknown architecture has those of its config.
    pub(crate) fn attention_heads(&self, layer: Option<usize>) -> Option<[usize; 2]> {
        if let Some(known) = &self.model.architecture {
            return known.layers.get(layer?)?.mixer()?.attention_heads();
        }
        let declared = |key| self.model.config().text_config().optional_size(key).ok().flatten();
        declared("num_attention_heads").map(|heads| [heads, declared("num_key_value_heads").unwrap_or(heads)])
    }
}

/// The format whose rules on ranks, kernels and memory apply to one.
pub(crate) fn judged_as(format: Format) -> Format {
    match format {
        Format::Fp8Block
        | Format::Fp8Channel
        | Format::Mxfp4
        | Format::Nvfp4
        | Format::Int4Group32
        | Format::Int4Group64
        | Format::Int4Group128 => format,
        Format::Int4Other { .. } => Format::Int4Group32,
        Format::Fp8Tensor | Format::Fp8OtherBlock { .. } => Format::Fp8Channel,
    }
}

fn layer_kinds(linears: &[Linear]) -> Vec<LayerKind> {
    let mut kinds = Vec::new();
    for linear in linears.iter().filter(|linear| !linear.site.draft && linear.role != Role::Embedding) {
        let kind = linear.format.map(|format| LayerKind { format, is_routed: linear.role.is_routed() });
        kinds.extend(kind.filter(|kind| !kinds.contains(kind)));
    }
    kinds
}
