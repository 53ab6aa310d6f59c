//! The model that a config implies, for sizing. It has no values to read.

use narrowcast_arch::{Architecture, Config, Family, Part, Role};
use narrowcast_checkpoint::{CONFIG, Checkpoint, Dtype, Span, Store, Tensor, read_json};

use crate::{Error, Model, Weight};

/// Far beyond any model, and low enough that no sum of sizes overflows.
const MOST_VALUES: u128 = 1 << 50;

impl<'a> Model<'a> {
    /// Every tensor is BF16, apart from those that are published as F32: the routers' buffer, and V3.2's norms.
    pub fn from_config(store: &'a dyn Store) -> Result<Self, Error> {
        let span = |len| Span { shard: 0, offset: 0, len };
        let tensors = vec![Tensor { name: String::new(), dtype: Dtype::BF16, shape: Vec::new(), span: span(0) }];
        let (shards, layout, assemblies) = Default::default();
        let checkpoint = Checkpoint { store, config: read_json(store, CONFIG)?, shards, tensors, layout, assemblies };
        let (config, fault) = (Config(&checkpoint.config), |problem: String| Error::config(&checkpoint, problem));
        let unknown = || {
            fault("is of no known family, so its tensors cannot be derived. Name the checkpoint or its Hub id".into())
        };
        let architecture =
            Architecture::from_config(config).map_err(|error| fault(error.to_string()))?.ok_or_else(unknown)?;
        let mut specs = architecture.tensors();
        specs.retain(|spec| !spec.optional || spec.site.draft);
        specs.extend(architecture.tower_tensors(config).map_err(|error| fault(error.to_string()))?);
        if specs.iter().map(|spec| spec.shape.iter().map(|&side| side as u128).product::<u128>()).sum::<u128>()
            > MOST_VALUES
        {
            return Err(fault(format!("describes over {MOST_VALUES} parameters, the limit. Correct its sizes")));
        }
        let weights = specs.into_iter().map(|spec| {
            let is_wide = spec.part == Part::ChoiceBias
                || (spec.role == Role::Norm && architecture.family == Family::DeepSeekV32);
            let dtype = if is_wide { Dtype::F32 } else { Dtype::BF16 };
            let data = span(spec.shape.iter().product::<usize>() * dtype.bitsize() / 8);
            let transposed = architecture.family == Family::GptOss && spec.site.expert.is_some();
            Weight { spec, source: 0, dtype, data, transposed, quantized: None }
        });
        Ok(Self {
            weights: weights.collect(),
            architecture: Some(architecture),
            checkpoint,
            dropped: Vec::new(),
            quant_method: None,
            power_of_two_scales: false,
            stacked_experts: false,
        })
    }
}
