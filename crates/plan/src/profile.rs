//! The little that engine rules need to know about a conversion.

use narrowcast_arch::{Architecture, Family, Role, Site};
use narrowcast_codec::Format;
use narrowcast_weights::{KvScaleName, Model};

use crate::engine::heads::Head;
use crate::engine::{Finding, Stacks};
use crate::{Action, Engine};

/// A linear layer of the output. The first of a layer's experts stands for them all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linear<'a> {
    pub module: &'a str,
    pub role: Role,
    pub site: Site,
    pub rows: usize,
    pub columns: usize,
    pub format: Option<Format>,
}

pub(crate) struct Profile<'a> {
    pub architecture: Option<&'a Architecture>,
    pub linears: Vec<Linear<'a>>,
    /// Query heads and KV heads.
    pub heads: Option<[usize; 2]>,
    /// Routed experts in a layer; 0 for a dense model.
    pub experts: usize,
    pub stacks: Option<Stacks>,
    pub kv_scales: Option<KvScaleName>,
    pub head: Head,
    /// The engines that the config makes stop, each with its key.
    pub stops: Vec<(Engine, &'static str)>,
    /// What an audit found in a stored checkpoint.
    pub audit: Vec<(Engine, Finding)>,
}

impl<'a> Profile<'a> {
    pub fn new(model: &'a Model, actions: &[Action]) -> Self {
        let all = model.weights.iter().zip(actions).filter(|(weight, _)| weight.spec.is_quantizable());
        let linears = all.filter(|(weight, _)| weight.spec.site.expert.unwrap_or(0) == 0).map(|(weight, action)| {
            let (spec, [rows, columns]) = (&weight.spec, weight.matrix());
            Linear { module: spec.module(), role: spec.role, site: spec.site, rows, columns, format: action.format() }
        });
        let declared = |key| model.config().text_config().optional_size(key).ok().flatten();
        let heads = match &model.architecture {
            Some(known) => Some([known.attention.heads, known.attention.kv_heads]),
            None => {
                declared("num_attention_heads").map(|heads| [heads, declared("num_key_value_heads").unwrap_or(heads)])
            }
        };
        let last_expert = model.weights.iter().filter_map(|weight| weight.spec.site.expert).max();
        let experts = last_expert.map_or(0, |last| last.saturating_add(1));
        Self {
            architecture: model.architecture.as_ref(),
            linears: linears.collect(),
            heads,
            experts,
            stacks: None,
            kv_scales: model.kv_scale_name(),
            head: match model.outside_layers(Role::Head) {
                _ if !model.is_tied() => Head::Untied,
                Some(_) => Head::TiedCopy,
                None => Head::Tied,
            },
            stops: Vec::new(),
            audit: Vec::new(),
        }
    }

    pub fn family(&self) -> Option<Family> {
        self.architecture.map(|known| known.family)
    }

    pub fn routed(&self) -> impl Iterator<Item = &Linear<'a>> {
        self.linears.iter().filter(|linear| linear.role.is_routed())
    }

    pub fn uses(&self, format: Format) -> bool {
        self.linears.iter().any(|linear| linear.format == Some(format))
    }

    pub fn formats(&self) -> Vec<Format> {
        [Format::Mxfp4, Format::Fp8Channel, Format::Fp8Block].into_iter().filter(|&format| self.uses(format)).collect()
    }

    pub fn experts_use(&self, format: Format) -> bool {
        self.routed().any(|linear| linear.format == Some(format))
    }

    pub fn find(&self, layer: Option<usize>, role: Role) -> Option<&Linear<'a>> {
        self.linears.iter().find(|linear| linear.site.layer == layer && linear.role == role)
    }
}
