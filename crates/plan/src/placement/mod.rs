//! Which experts each rank holds.

mod balance;
mod loads;
mod pack;

use narrowcast_engines::{Engine, Launch, Outline, Parallel, ServeCommand, Status, obeys_placement};
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::balance::{Slots, Topology, balance, imbalance, in_order};
use crate::{Error, Notes, Recipe};

/// The number of groups of experts, for a config that leaves out `n_group`.
const DEFAULT_GROUPS: usize = 8;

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
    /// Set if there are loads or copies, and something follows the placement: a grouped layout, or SGLang by a map.
    pub balance: Option<Balance>,
    /// Whether SGLang may serve the output, and follows a placement for this family.
    is_obeyed: bool,
}

impl Placement {
    /// The one key of a map.
    pub const MAP_KEY: &str = "physical_to_logical_map";

    /// `None` for a model without experts, unless the recipe needs them.
    pub(crate) fn new(
        model: &Model,
        recipe: &Recipe,
        Parallel { ep, .. }: Parallel,
        notes: &mut Notes,
    ) -> Result<Option<Self>, Error> {
        let redundant = recipe.redundant.unwrap_or(0);
        let is_balanced = recipe.is_balanced();
        if !is_balanced && recipe.layout.is_none() {
            return Ok(None);
        }
        let no_experts = || {
            Error::Recipe(format!(
                "{} has no routed experts of a known family, so there is nothing to lay out or place",
                model.checkpoint.store.name()
            ))
        };
        let family = model.family.ok_or_else(no_experts)?;
        let architecture = model.architecture.as_ref().ok_or_else(no_experts)?;
        let experts = architecture.experts().ok_or_else(no_experts)?;
        let count = experts.count;
        check_ranks(count, ep, redundant, is_balanced)?;
        let nodes = recipe.node_count()?;

        let plain = balance(&vec![0.0; count], ep, redundant, Topology::FLAT);
        let other_engine = recipe.engine.filter(|&engine| engine != Engine::Sglang);
        let is_obeyed = obeys_placement(model.family) && other_engine.is_none();
        if !is_balanced {
            return Ok(Some(Self { balanced: Vec::new(), plain, balance: None, is_obeyed }));
        }

        let has_experts: Vec<_> = architecture.layers.iter().map(|layer| layer.experts().is_some()).collect();
        let loads = match &recipe.loads {
            Some(path) => loads::read(path, count, &has_experts)?,
            None => vec![vec![1.0; count]; has_experts.len()],
        };
        let declared_groups = model.config().optional_size("n_group").ok().flatten().unwrap_or(DEFAULT_GROUPS);
        let groups = if experts.are_grouped && count.is_multiple_of(declared_groups) { declared_groups } else { 1 };
        let topology = Topology { groups, nodes };
        let balanced: Vec<_> = loads.iter().map(|layer_loads| balance(layer_loads, ep, redundant, topology)).collect();

        let routed_layers = || (0..loads.len()).filter(|&layer| has_experts[layer]);
        let ordered = in_order(count, ep);
        let summary = Balance {
            before: mean_and_worst(routed_layers().map(|layer| imbalance(&loads[layer], &ordered)).collect()),
            after: mean_and_worst(routed_layers().map(|layer| imbalance(&loads[layer], &balanced[layer])).collect()),
            redundant: redundant as u64,
            nodes: nodes as u64,
            fingerprint: fingerprint(&balanced),
        };

        if recipe.loads.is_none() {
            notes.warnings.push("without --loads, every expert counts as equally hot".to_owned());
        }
        let even_redundant = (count + redundant).next_multiple_of(ep) - count;
        if even_redundant != redundant {
            notes.warnings.push(format!(
                "SGLang needs equal slots on every rank, so it gets no map. --redundant {even_redundant} gives those"
            ));
        }
        if let Some(engine) = other_engine.filter(|_| !recipe.is_grouped()) {
            notes.warnings.push(format!("{engine} takes no placement, so it gains nothing and gets no map"));
        } else if !obeys_placement(model.family) {
            let model_type = family.model_type;
            notes.warnings.push(format!("SGLang does not follow a placement for {model_type}, so it gets no map"));
        }
        // An ordinary checkpoint has its experts in order, so only a map brings the gain.
        let is_of_use = recipe.is_grouped() || (is_obeyed && even_redundant == redundant);
        Ok(Some(Self { balanced, plain, balance: is_of_use.then_some(summary), is_obeyed }))
    }

    /// A placement alone, for a checkpoint that stays as it is. It refuses one that SGLang could not use.
    pub fn for_sglang(model: &Model, recipe: &Recipe, notes: &mut Notes) -> Result<(Self, ServeCommand), Error> {
        let cluster = recipe.cluster_for(model)?;
        let placement = Self::new(model, recipe, cluster.parallel, notes)?;
        let placement = placement.ok_or_else(|| Error::Recipe("a placement needs --loads or --redundant".into()))?;
        if placement.map().is_none() {
            return Err(Error::Refused(notes.warnings.pop().expect("a placement without a map says why")));
        }
        let engine = Engine::Sglang;
        let outline = Outline::audited(model);
        let verdict = outline.verdict(engine, cluster);
        if !verdict.status.is_usable() {
            return Err(Error::refused_by(&verdict));
        }
        notes.warnings.extend(verdict.reasons.into_iter().filter(|_| verdict.status != Status::Loads));
        let nodes = recipe.node_count()?;
        let launch = Launch { engine, cluster, pp: 1, nodes, fp8_cache: None, context: None, memory_fraction: None };
        Ok((placement, outline.command(&launch, &verdict.flags).expect("SGLang is a server")))
    }

    pub(crate) fn slots(&self, layer: usize) -> &Slots {
        self.balanced.get(layer).unwrap_or(&self.plain)
    }

    /// What SGLang's `--init-expert-location` takes, where SGLang follows it. It allows no other key.
    pub fn map(&self) -> Option<Value> {
        let is_even = self.plain.iter().all(|slots| slots.len() == self.plain[0].len());
        if self.balance.is_none() || !is_even || !self.is_obeyed {
            return None;
        }
        let rows: Vec<_> = self.balanced.iter().map(|slots| slots.concat()).collect();
        Some(json!({Self::MAP_KEY: rows}))
    }
}

fn check_ranks(experts: usize, ep: usize, redundant: usize, is_balanced: bool) -> Result<(), Error> {
    let problem = if ep > experts {
        format!("--ep {ep} is more than the {experts} experts of a layer. Lower it, and slice them with --tp")
    } else if is_balanced && ep == 1 {
        "--loads and --redundant place experts on several ranks. Give their number with --ep".to_owned()
    } else if redundant > experts * (ep - 1) {
        format!("--redundant {redundant} is more than a copy of every expert on every rank. Lower it")
    } else {
        return Ok(());
    };
    Err(Error::Recipe(problem))
}

fn mean_and_worst(imbalances: Vec<f64>) -> [f64; 2] {
    let mean = imbalances.iter().sum::<f64>() / imbalances.len().max(1) as f64;
    let worst = imbalances.into_iter().fold(1.0, f64::max);
    [mean, worst]
}

fn fingerprint(layers: &[Slots]) -> String {
    let digest = twox_hash::XxHash3_64::oneshot(json!(layers).to_string().as_bytes());
    format!("{digest:016x}")
}
