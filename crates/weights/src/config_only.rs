//! The model that a config implies, for sizing. It has no values to read.

use narrowcast_arch::{Config, ExpertStorage, Family, Parameter, Role, TensorSpec};
use narrowcast_checkpoint::{CONFIG, Checkpoint, Dtype, Span, Store, Tensor, read_json};

use crate::{AsSaved, Error, Model, Weight};

/// Far beyond any model, and low enough that no sum of sizes overflows.
const MAX_VALUES: u128 = 1 << 50;

impl<'a> Model<'a> {
    /// Every tensor is BF16, apart from those that are published in a wider type.
    pub fn from_config(store: &'a dyn Store) -> Result<Self, Error> {
        let span = |len| Span { shard: 0, offset: 0, len };
        let checkpoint = Checkpoint {
            store,
            config: read_json(store, CONFIG)?,
            shards: Vec::new(),
            // Every weight names this as its source.
            tensors: vec![Tensor { name: String::new(), dtype: Dtype::BF16, shape: Vec::new(), span: span(0) }],
            layout: None,
            rank_split: None,
            assemblies: Vec::new(),
        };
        let config = Config(&checkpoint.config);
        let fault = |error| Error::config(&checkpoint, error);
        let Some(family) = Family::of(config).map_err(fault)? else {
            let problem = "is of no known family, so its tensors cannot be derived. Name the checkpoint or its Hub id";
            return Err(Error::config(&checkpoint, problem));
        };
        let architecture = family.architecture(config).map_err(fault)?;

        let mut specs = architecture.tensors();
        specs.retain(|spec| !spec.optional || spec.site.draft);
        if let Some(tower) = config.section("vision_config") {
            specs.extend((family.tower_tensors)(&architecture, config, tower).map_err(fault)?);
        }
        let values_of = |spec: &TensorSpec| spec.shape.iter().map(|&side| side as u128).product::<u128>();
        if specs.iter().map(values_of).sum::<u128>() > MAX_VALUES {
            let problem = format!("describes over {MAX_VALUES} parameters, the limit. Correct its sizes");
            return Err(Error::config(&checkpoint, problem));
        }

        let weights = specs.into_iter().map(|spec| {
            let dtype = match (spec.role, spec.parameter) {
                (_, Parameter::ExpertTable) => Dtype::I64,
                (_, Parameter::ChoiceBias | Parameter::PositionBias | Parameter::Hyper(..)) => Dtype::F32,
                (Role::Norm, _) if family.has_f32_norms => Dtype::F32,
                _ => Dtype::BF16,
            };
            let data = span(values_of(&spec) as usize * dtype.bitsize() / 8);
            let transposed = family.expert_storage == ExpertStorage::StackedAndTransposed && spec.site.expert.is_some();
            Weight { transposed, ..Weight::unquantized(spec, 0, dtype, data) }
        });
        Ok(Self {
            weights: weights.collect(),
            family: Some(family),
            architecture: Some(architecture),
            checkpoint,
            dropped: Vec::new(),
            quantization: None,
            stacked_experts: false,
            as_saved: AsSaved::default(),
        })
    }
}
