//! From a parameter's name in the trained model to the weights that it holds.

use std::collections::HashMap;

use narrowcast_arch::Architecture;

use crate::Model;
use crate::stacks::{expert_name, parts_of_stack};

/// The weights that one of the trained model's parameters holds.
pub(super) struct Target {
    /// The parameter's name there.
    pub parameter: String,
    pub weights: Vec<TargetWeight>,
    /// `None` unless it is a stack.
    pub experts: Option<usize>,
    /// The rows and columns of the parameter, or of one expert's part of it.
    pub matrix: [usize; 2],
}

pub(super) struct TargetWeight {
    /// Among the model's weights.
    pub place: usize,
    pub expert: usize,
    /// Where it starts in its expert's part, since that may hold both gate and up.
    pub first_row: usize,
}

pub(super) struct Targets {
    /// Each weight's place, by its published name.
    places: HashMap<String, usize>,
}

impl Targets {
    pub fn of(model: &Model) -> Self {
        Self { places: model.weights.iter().map(|weight| weight.spec.name.clone()).zip(0..).collect() }
    }

    pub fn find(&self, model: &Model, parameter: &str) -> Option<Target> {
        let name = model.family.map_or(parameter.to_owned(), |family| (family.published_name)(parameter));
        let experts = model.architecture.as_ref().and_then(Architecture::experts);
        let stack = experts.and_then(|experts| Some((experts.count, parts_of_stack(experts, &name)?)));
        let Some((count, (block, parts))) = stack else { return self.single(model, parameter, &name) };
        let [rows, columns] = model.weights[*self.places.get(&expert_name(block, 0, parts[0]))?].matrix();
        let mut weights = Vec::new();
        for expert in 0..count {
            for (index, part) in parts.iter().enumerate() {
                let place = *self.places.get(&expert_name(block, expert, part))?;
                weights.push(TargetWeight { place, expert, first_row: index * rows });
            }
        }
        Some(Target {
            parameter: parameter.to_owned(),
            weights,
            experts: Some(count),
            matrix: [parts.len() * rows, columns],
        })
    }

    /// The target that is the weight with this published name.
    pub fn single(&self, model: &Model, parameter: &str, name: &str) -> Option<Target> {
        let place = *self.places.get(name)?;
        let weight = &model.weights[place];
        let weights = vec![TargetWeight { place, expert: 0, first_row: 0 }];
        let target = Target { parameter: parameter.to_owned(), weights, experts: None, matrix: weight.matrix() };
        (weight.is_readable() && weight.values() > 0).then_some(target)
    }
}
