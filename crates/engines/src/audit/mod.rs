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
use crate::rules::NeededKey;
use crate::verdict::Finding;
use crate::{Engine, Status, settings};

impl<'a> Outline<'a> {
    /// [`Self::stored`], whose verdicts also hold the config against the tensors.
    pub fn audited(model: &'a Model<'a>) -> Self {
        let of_engine = |engine| findings(model, engine).into_iter().map(move |finding| (engine, finding));
        let mut outline = Self::stored(model);
        // Files for each rank are opened under other names than they have.
        if model.checkpoint.layout.is_none() {
            outline.settled.extend(Engine::ALL.into_iter().flat_map(of_engine));
        }
        outline
    }
}

fn findings(model: &Model, engine: Engine) -> Vec<Finding> {
    let declaration = match Declaration::read(model, engine) {
        Ok(declaration) => declaration,
        Err(finding) => return vec![finding],
    };
    let mut faults = layers::mixed_fusions(model, engine);
    faults.extend(layers::contradictions(model, engine, &declaration));
    faults.extend(misnamed_embedding(model).filter(|_| engine.is_server()));

    faults.extend(left_by_trainer(model));

    let missing = settings::needed_keys(model, engine).into_iter().filter(|needed| needed.without_it != Status::Loads);
    let missing = missing.map(|NeededKey { key, value, without_it }| {
        Finding::new(without_it, format!("config.json needs `{key}: {value}`. Add it"))
    });
    summarize(faults).into_iter().chain(missing).collect()
}

/// narrowcast reads past these, and engines do not.
fn left_by_trainer(model: &Model) -> Vec<Fault> {
    let fault = |subject: &str, problem: &str| Fault {
        status: Status::Misreads,
        subject: subject.to_owned(),
        problem: format!("{problem}. `narrowcast convert` removes it"),
    };
    let wrapped = model.as_saved.wrapped(&model.checkpoint);
    let mut faults = Vec::from_iter(wrapped.map(|tensor| fault(&tensor.name, "has a trainer's wrapper in its name")));
    if model.as_saved.had_stale_quantization {
        faults.push(fault("quantization_config", "is left over, and does not describe the tensors"));
    }
    faults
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
