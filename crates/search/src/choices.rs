//! The groups of matrices that get one format each, and the formats that the engine serves each of them in.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Format, ScaleRule};
use narrowcast_engines::Status;
use narrowcast_plan::{Action, Error, Recipe, Rule, Scheme, planned_actions};
use narrowcast_weights::Model;
use rayon::prelude::*;

/// Without a list of schemes, a group may take the first of each row that the engine serves it in.
const USUAL_SCHEMES: [&[Scheme]; 4] =
    [&[Scheme::Mxfp4, Scheme::Int4], &[Scheme::Nvfp4], &[Scheme::Fp8Block, Scheme::Fp8Channel], &[Scheme::Bf16]];

/// One format that a group may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// `None` leaves it unquantized.
    pub format: Option<Format>,
    /// How its scales are chosen. `None` if its values carry over, so that nothing is lost.
    pub rule: Option<ScaleRule>,
    /// The group's size.
    pub bytes: u64,
}

/// The matrices of a layer that engines hold as one parameter.
#[derive(Clone, Debug)]
pub struct Group {
    /// Their layer.
    pub layer: usize,
    /// The role that stands for them all.
    pub marker: Role,
    /// All their roles.
    pub roles: BTreeSet<Role>,
    /// Indices into the model's weights.
    pub weights: Vec<usize>,
    /// Whether text runs it. A draft layer plays no part in the logits, and an indexer none in short sequences.
    pub is_measured: bool,
    /// From the smallest to the largest. There is at least one.
    pub choices: Vec<Choice>,
}

/// Everything that a search may choose for one model.
pub struct Choices<'a> {
    pub(crate) model: &'a Model<'a>,
    /// What every recipe that is tried has: the engine, the GPU, the ranks and what is kept.
    pub(crate) constraints: Recipe,
    /// Whether the engine has been checked on this model at all. If so, no unverified mix is proposed.
    pub(crate) is_verified: bool,
    /// In the order of their layers.
    pub groups: Vec<Group>,
    /// The size of the weights that are in no group.
    pub fixed_bytes: u64,
}

impl Choice {
    /// The scheme that gives it.
    pub fn scheme(self) -> Scheme {
        self.format.map_or(Scheme::Bf16, Scheme::of)
    }

    pub(crate) fn rounding(self) -> Option<(Format, ScaleRule)> {
        self.format.zip(self.rule)
    }
}

impl Group {
    /// The words that select it in a rule.
    pub fn role_names(&self) -> Vec<&'static str> {
        if self.marker.is_routed() {
            vec![self.marker.group()]
        } else {
            self.roles.iter().map(|role| role.name()).collect()
        }
    }

    /// The choices that lose something, the coarsest first. There are none if text does not run it.
    pub(crate) fn roundings(&self) -> impl DoubleEndedIterator<Item = (Format, ScaleRule)> {
        self.choices.iter().filter(|_| self.is_measured).filter_map(|choice| choice.rounding())
    }
}

impl<'a> Choices<'a> {
    /// Without `schemes`, it takes the usual ones and the source's own. It refuses one that no group can have.
    pub fn new(model: &'a Model<'a>, constraints: &Recipe, schemes: &[Scheme]) -> Result<Self, Error> {
        let mut unquantized = constraints.clone();
        unquantized.scheme = Some(Scheme::Bf16);
        let (_, status) = planned_actions(model, &unquantized)?;
        let ungrouped = model.weights.iter().filter(|weight| !weight.spec.is_quantizable());
        let mut choices = Self {
            model,
            constraints: constraints.clone(),
            is_verified: status != Status::Unverified,
            groups: groups_of(model),
            fixed_bytes: ungrouped.map(|weight| weight.bytes_as(None)).sum(),
        };
        if schemes.is_empty() {
            choices.add_usual_schemes();
        }
        for &scheme in schemes {
            let offered = choices.offered_by(scheme)?;
            choices.add(offered);
        }
        choices.settle();
        Ok(choices)
    }

    /// The size with no group quantized.
    pub fn unquantized_bytes(&self) -> u64 {
        self.fixed_bytes + self.groups.iter().map(|group| self.unquantized(group).bytes).sum::<u64>()
    }

    /// What becomes of each weight under a recipe, if the engine is known to serve that.
    pub(crate) fn served_actions(&self, recipe: &Recipe) -> Result<Vec<Action>, Error> {
        match planned_actions(self.model, recipe)? {
            (_, Status::Unverified) if self.is_verified => {
                Err(Error::Refused("whether the engine serves it on this GPU is not known".into()))
            }
            (actions, _) => Ok(actions),
        }
    }

    fn add_usual_schemes(&mut self) {
        let stored = self.model.weights.iter().filter_map(|weight| weight.format?.written_equivalent());
        let of_source = Vec::from_iter(BTreeSet::from_iter(stored).into_iter().map(Scheme::of));
        for alternatives in USUAL_SCHEMES.into_iter().chain(of_source.chunks(1)) {
            let mut offered = vec![None; self.groups.len()];
            for &scheme in alternatives {
                let is_complete = offered.iter().all(Option::is_some);
                let found = if is_complete { Vec::new() } else { self.offered_by(scheme).unwrap_or_default() };
                for (slot, choice) in offered.iter_mut().zip(found) {
                    *slot = slot.or(choice);
                }
            }
            self.add(offered);
        }
    }

    /// Each group's choice under a scheme. Where the engine refuses the scheme as a whole, each kind of group is tried alone.
    fn offered_by(&self, scheme: Scheme) -> Result<Vec<Option<Choice>>, Error> {
        let mut uniform = self.constraints.clone();
        uniform.scheme = Some(scheme);
        let refusal = match self.served_actions(&uniform) {
            Ok(actions) => {
                return Ok(self.groups.iter().map(|group| self.choice_of(group, scheme, &actions)).collect());
            }
            Err(refusal) => refusal,
        };
        let kinds = BTreeSet::from_iter(self.groups.iter().map(Group::role_names));
        let try_alone = |roles: Vec<&'static str>| {
            let mut rule = Rule::new(scheme);
            rule.roles = roles.iter().map(|&role| role.to_owned()).collect();
            let mut alone = self.constraints.clone();
            alone.rules = vec![rule];
            Some((roles, self.served_actions(&alone).ok()?))
        };
        let served: BTreeMap<_, _> = kinds.into_par_iter().filter_map(try_alone).collect();
        if served.is_empty() {
            return Err(Error::Refused(format!("no layer can be {scheme}: {refusal}. Leave it out of --schemes")));
        }
        Ok(self.groups.iter().map(|group| self.choice_of(group, scheme, served.get(&group.role_names())?)).collect())
    }

    /// `None` if the scheme's format passes the group over.
    fn choice_of(&self, group: &Group, scheme: Scheme, actions: &[Action]) -> Option<Choice> {
        let format = actions[group.weights[0]].format();
        let rule = group.weights.iter().find_map(|&index| match actions[index] {
            Action::Encode(_, rule) => Some(rule),
            Action::Copy | Action::CopyCodes(_) | Action::Decode => None,
        });
        (format.is_some() || scheme == Scheme::Bf16).then(|| Choice {
            format,
            rule,
            bytes: self.bytes_of(group, format),
        })
    }

    pub(crate) fn unquantized(&self, group: &Group) -> Choice {
        Choice { format: None, rule: None, bytes: self.bytes_of(group, None) }
    }

    fn bytes_of(&self, group: &Group, format: Option<Format>) -> u64 {
        group.weights.iter().map(|&index| self.model.weights[index].bytes_as(format)).sum()
    }

    /// A recipe has one size for all groups of INT4, so the first that is offered holds.
    fn add(&mut self, offered: Vec<Option<Choice>>) {
        for (group, choice) in self.groups.iter_mut().zip(offered) {
            let Some(choice) = choice.filter(|choice| group.choices.iter().all(|own| own.format != choice.format))
            else {
                continue;
            };
            if let Some(size) =
                choice.format.filter(|format| format.codec() == Codec::Int4).map(Format::column_multiple)
                && *self.constraints.group_size.get_or_insert(size) != size
            {
                continue;
            }
            group.choices.push(choice);
        }
    }

    /// Leaves one choice to each group that cannot be measured: the smallest in a draft layer, whose errors the model
    /// itself corrects, and the finest in an indexer, which is small.
    fn settle(&mut self) {
        for index in 0..self.groups.len() {
            let unquantized = self.unquantized(&self.groups[index]);
            let group = &mut self.groups[index];
            group.choices.sort_by_key(|choice| choice.bytes);
            if group.choices.is_empty() {
                group.choices.push(unquantized);
            } else if self.model.weights[group.weights[0]].spec.site.draft {
                group.choices.truncate(1);
            } else if !group.is_measured {
                let finest = group.choices.iter().rfind(|choice| choice.format.is_some());
                group.choices = vec![*finest.unwrap_or(&unquantized)];
            }
        }
    }
}

fn groups_of(model: &Model) -> Vec<Group> {
    let mut groups = BTreeMap::new();
    for (index, weight) in model.weights.iter().enumerate().filter(|(_, weight)| weight.spec.is_quantizable()) {
        let (layer, marker) = model.fusion_key(weight);
        let layer = layer.expect("a known family's linear layers are in its decoder");
        let group = groups.entry((layer, marker)).or_insert_with(|| Group {
            layer,
            marker,
            roles: BTreeSet::new(),
            weights: Vec::new(),
            is_measured: !weight.spec.site.draft && !matches!(marker, Role::IndexerQuery | Role::IndexerKey),
            choices: Vec::new(),
        });
        group.roles.insert(weight.spec.role);
        group.weights.push(index);
    }
    groups.into_values().collect()
}
