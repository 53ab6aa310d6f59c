//! Which experts each rank holds.

mod balance;
mod loads;

use narrowcast_engines::{Parallel, obeys_placement};
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::balance::{Slots, balance, imbalance, in_order};
use crate::{Error, Notes, Recipe};

const RANKS_IN_A_NODE: usize = 8;

/// How evenly a placement loads the ranks: the busiest one's load over the mean, so that 1 is perfect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Balance {
    /// With experts in order and no copies: the mean over the layers, then the worst layer.
    pub before: [f64; 2],
    /// The same, as placed.
    pub after: [f64; 2],
    /// How many slots hold a further copy of an expert, in each layer.
    pub redundant: u64,
    /// How many nodes the ranks are on.
    pub nodes: u64,
    /// Tells one placement from another. It is opaque.
    pub fingerprint: String,
}

/// The slots of every layer.
pub struct Placement {
    /// For decoder layers, if there are loads or copies.
    balanced: Vec<Slots>,
    /// For all others.
    plain: Slots,
    /// Set if there are loads or copies.
    pub balance: Option<Balance>,
    is_obeyed: bool,
}

impl Placement {
    /// `None` for a model without experts, unless the recipe needs them.
    pub(crate) fn new(
        model: &Model,
        recipe: &Recipe,
        Parallel { tp, ep, .. }: Parallel,
        notes: &mut Notes,
    ) -> Result<Option<Self>, Error> {
        let redundant = recipe.redundant.unwrap_or(0);
        let refuse = |problem: String| Err(Error::Recipe(problem));
        let is_balanced = recipe.loads.is_some() || redundant > 0;
        if !is_balanced && recipe.layout.is_none() {
            return Ok(None);
        }
        let known = model.family.zip(model.architecture.as_ref());
        let Some((family, architecture, experts)) =
            known.and_then(|(family, known)| Some((family, known, known.experts()?)))
        else {
            return refuse(format!(
                "{} has no routed experts of a known family, so there is nothing to lay out or place",
                model.checkpoint.store.name()
            ));
        };
        let count = experts.count;
        let nodes = recipe.nodes.unwrap_or(tp.div_ceil(RANKS_IN_A_NODE));
        if ep > count {
            return refuse(format!(
                "--ep {ep} is more than the {count} experts of a layer. Lower it, and slice them with --tp"
            ));
        } else if is_balanced && ep == 1 {
            return refuse(
                "--loads and --redundant place experts on several ranks. Give their number with --ep".into(),
            );
        } else if redundant > count * (ep - 1) {
            return refuse(format!(
                "--redundant {redundant} is more than a copy of every expert on every rank. Lower it"
            ));
        } else if recipe.nodes.is_some() && (nodes == 0 || !tp.is_multiple_of(nodes)) {
            return refuse(format!("--nodes {nodes} does not divide the {tp} ranks. Change it"));
        }
        let plain = balance(&vec![0.0; count], ep, redundant, [1, 1]);
        let is_obeyed = obeys_placement(model.family);
        let has_experts: Vec<_> = architecture.layers.iter().map(|layer| layer.experts().is_some()).collect();
        if !is_balanced {
            return Ok(Some(Self { balanced: Vec::new(), plain, balance: None, is_obeyed }));
        }
        let even = || Ok(vec![vec![1.0; count]; has_experts.len()]);
        let loads = recipe.loads.as_deref().map_or_else(even, |path| loads::read(path, count, &has_experts))?;
        let declared = model.config().optional_size("n_group").ok().flatten().unwrap_or(8);
        let groups = if experts.are_grouped && count.is_multiple_of(declared) { declared } else { 1 };
        let balanced = Vec::from_iter(loads.iter().map(|loads| balance(loads, ep, redundant, [groups, nodes])));
        let summary = |slots: &dyn Fn(usize) -> Slots| {
            let routed = (0..loads.len()).filter(|&layer| has_experts[layer]);
            let each = Vec::from_iter(routed.map(|layer| imbalance(&loads[layer], &slots(layer))));
            [each.iter().sum::<f64>() / each.len().max(1) as f64, each.iter().copied().fold(1.0, f64::max)]
        };
        let before = summary(&|_| in_order(count, ep));
        let after = summary(&|layer| balanced[layer].clone());
        let fingerprint = format!("{:016x}", twox_hash::XxHash3_64::oneshot(json!(balanced).to_string().as_bytes()));

        let spare = (count + redundant).next_multiple_of(ep) - count;
        let warnings = [
            recipe.loads.is_none().then(|| "without --loads, every expert counts as equally hot".to_owned()),
            (spare != redundant).then(|| {
                format!("SGLang needs equal slots on every rank, so it gets no map. --redundant {spare} gives those")
            }),
            (!is_obeyed)
                .then(|| format!("SGLang does not follow a placement for {}, so it gets no map", family.model_type)),
        ];
        notes.warnings.extend(warnings.into_iter().flatten());
        let balance = Balance { before, after, redundant: redundant as u64, nodes: nodes as u64, fingerprint };
        Ok(Some(Self { balanced, plain, balance: Some(balance), is_obeyed }))
    }

    pub(crate) fn slots(&self, layer: usize) -> &Slots {
        self.balanced.get(layer).unwrap_or(&self.plain)
    }

    /// What SGLang's `--init-expert-location` takes, where SGLang follows it. It allows no other key.
    pub fn map(&self) -> Option<Value> {
        let is_even = self.plain.iter().all(|slots| slots.len() == self.plain[0].len());
        let rows = Vec::from_iter(self.balanced.iter().map(|slots| slots.concat()));
        (self.balance.is_some() && is_even && self.is_obeyed).then(|| json!({"physical_to_logical_map": rows}))
    }
}
