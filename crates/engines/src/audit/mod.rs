//! Holds a stored checkpoint's tensors against what an engine builds from its `quantization_config`.
//!
//! The config alone decides which layers an engine quantizes. `declaration` reads it as each engine does, `lookup`
//! matches its lists against a layer's names, and `layers` compares the outcome with the tensors.

mod declaration;
mod layers;
mod lookup;
mod stored;

use std::collections::HashMap;

use narrowcast_arch::Role;
use narrowcast_weights::Model;

use self::declaration::Declaration;
use self::layers::Fault;
use crate::outline::Outline;
use crate::verdict::Finding;
use crate::{Engine, Status};

impl<'a> Outline<'a> {
    /// [`Self::stored`], whose verdicts also hold the config against the tensors.
    pub fn audited(model: &'a Model<'a>) -> Self {
        let of_engine = |engine| findings(model, engine).into_iter().map(move |finding| (engine, finding));
        Self { audit: Engine::ALL.into_iter().flat_map(of_engine).collect(), ..Self::stored(model) }
    }
}

fn findings(model: &Model, engine: Engine) -> Vec<Finding> {
    let declaration = match Declaration::read(model, engine) {
        Ok(declaration) => declaration,
        Err(finding) => return vec![finding],
    };
    let mut faults = layers::mixed_fusions(model, engine);
    faults.extend(layers::contradictions(model, engine, &declaration));
    faults.extend(unplaced_tensors(model, engine));
    faults.extend(misnamed_embedding(model).filter(|_| engine.is_server()));

    let needed = (engine.class(model.family).needed_key)(model);
    let missing = needed.filter(|needed| !needed.is_default && model.config().get(needed.key).is_none());
    let missing = missing.map(|needed| format!("config.json needs `{}: {}`. Add it", needed.key, needed.value));
    summarize(faults).into_iter().chain(missing.map(|reason| Finding::new(Status::Refused, reason))).collect()
}

fn unplaced_tensors(model: &Model, engine: Engine) -> Vec<Fault> {
    let unplaced = model.weights.iter().filter(|weight| weight.spec.role == Role::Other && model.family.is_some());
    let faults = unplaced.map(|weight| Fault {
        status: if engine.is_server() { Status::Refused } else { Status::Caveat },
        subject: weight.spec.name.clone(),
        problem: "is no part of this family's model, so it reaches no parameter. Remove it".into(),
    });
    faults.collect()
}

fn misnamed_embedding(model: &Model) -> Option<Fault> {
    let embedding = model.outside_layers(Role::Embedding)?;
    model.source_name(embedding).ends_with("lm_head.weight").then(|| Fault {
        status: Status::Misreads,
        subject: embedding.spec.name.clone(),
        problem: "is on disk only under the tied head's name. `narrowcast convert` gives it its own".into(),
    })
}

/// One finding for each kind of fault, which names its first subject.
fn summarize(faults: Vec<Fault>) -> Vec<Finding> {
    let mut places = HashMap::new();
    let mut kinds: Vec<(&Fault, usize)> = Vec::new();
    for fault in &faults {
        let place = *places.entry((&fault.problem, fault.status.is_usable())).or_insert(kinds.len());
        match kinds.get_mut(place) {
            Some((_, others)) => *others += 1,
            None => kinds.push((fault, 0)),
        }
    }
    let finding = |(Fault { status, subject, problem }, others): (&Fault, usize)| {
        let others = if others > 0 { format!(" (like {others} more)") } else { String::new() };
        Finding::new(*status, format!("{subject}{others} {problem}"))
    };
    kinds.into_iter().map(finding).collect()
}
