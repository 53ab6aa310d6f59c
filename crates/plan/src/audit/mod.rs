//! Holds a stored checkpoint's tensors against what an engine builds from its `quantization_config`.
//!
//! The config alone decides which layers an engine quantizes. `declaration` reads it as each engine does, `lookup`
//! matches its lists against a layer's names, and `layers` compares the outcome with the tensors.

mod declaration;
mod layers;
mod lookup;

use std::collections::HashMap;

use narrowcast_arch::Role;
use narrowcast_weights::Model;

use self::declaration::Declaration;
use crate::engine::{ENGINES, Finding};
use crate::spelling::key_that_sglang_needs;
use crate::{Engine, Outline, Status};

/// One way in which a tensor or a layer goes wrong.
struct Fault {
    status: Status,
    /// A tensor or a module.
    subject: String,
    /// What follows its name in a sentence.
    problem: String,
}

impl<'a> Outline<'a> {
    /// [`Self::stored`], whose verdicts also hold the config against the tensors.
    pub fn audited(model: &'a Model<'a>) -> Self {
        let mut outline = Self::stored(model);
        let of_engine = |engine| findings(model, engine).into_iter().map(move |finding| (engine, finding));
        outline.profile.audit = ENGINES.into_iter().flat_map(of_engine).collect();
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
    let unplaced = model.weights.iter().filter(|weight| weight.spec.role == Role::Other && model.family().is_some());
    faults.extend(unplaced.map(|weight| Fault {
        status: if engine == Engine::Transformers { Status::Caveat } else { Status::Refused },
        subject: weight.spec.name.clone(),
        problem: "is no part of this family's model, so it reaches no parameter. Remove it".into(),
    }));

    let embedding = model.outside_layers(Role::Embedding).filter(|_| engine != Engine::Transformers);
    faults.extend(embedding.filter(|embedding| model.source_name(embedding).ends_with("lm_head.weight")).map(
        |embedding| Fault {
            status: Status::Misreads,
            subject: embedding.spec.name.clone(),
            problem: "is on disk only under the tied head's name. `narrowcast convert` gives it its own".into(),
        },
    ));

    let lacking =
        key_that_sglang_needs(model).filter(|(key, _)| engine == Engine::Sglang && model.config().get(key).is_none());
    let lacking = lacking.filter(|(key, value)| (*key, value.as_u64()) != ("full_attention_interval", Some(4)));
    let lacking = lacking
        .map(|(key, value)| Finding::new(Status::Refused, format!("config.json needs `{key}: {value}`. Add it")));
    summarize(faults).into_iter().chain(lacking).collect()
}

/// One finding for each kind of fault, which names its first subject.
fn summarize(faults: Vec<Fault>) -> Vec<Finding> {
    let (mut places, mut kinds) = (HashMap::new(), Vec::<(&Fault, usize)>::new());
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
