//! Gives a model's weights the steps that merge an adapter. Every tensor of the adapter must find a target, and fit it.

use std::collections::BTreeMap;
use std::sync::Arc;

use narrowcast_arch::{ExpertStorage, Role};
use narrowcast_checkpoint::{AdapterFolder, Tensor};
use serde_json::Value;

use super::config::AdapterConfig;
use super::entries::{Entries, Factors};
use super::merge::Step;
use super::target::{Target, TargetWeight, Targets};
use super::view::View;
use crate::stacks::{DOWN_STACK, INPUT_STACK};
use crate::{Error, Model};

const OWN_BASE: &str = "Use the base that the adapter was trained on";
const SAVE_AGAIN: &str = "Save the adapter again";

impl Model<'_> {
    /// Gives a [`Merge`](super::Merge) to each weight that the adapter changes.
    ///
    /// In training, a module's factors change that module alone, even where the head is tied to the embedding. So the
    /// two are merged apart, and if they then differ, [`Self::use_trained_head`] unties them.
    pub(crate) fn merge_adapter(&mut self, folder: &AdapterFolder) -> Result<(), Error> {
        let store = self.checkpoint.store;
        let config = AdapterConfig::read(store, &folder.config)?;
        let tensors = self.checkpoint.attach(&folder.weights)?;
        if tensors.is_empty() {
            let problem =
                format!("holds no tensor, as happens when sharded training does not gather them. {SAVE_AGAIN}");
            return Err(narrowcast_checkpoint::Error::invalid(store.describe(&folder.weights), problem).into());
        }
        let entries = Entries::of(tensors).map_err(|tensor| {
            Error::tensor(&self.checkpoint, &tensor, format!("is there twice, under two names. {SAVE_AGAIN}"))
        })?;

        let is_head_shared = self.is_tied() && !self.has_trained_head()?;
        let lacks_head = self.is_tied() && self.outside_layers(Role::Head).is_none();
        if lacks_head {
            self.add_head_copy();
        }
        let targets = Targets::of(self);
        Attachment { model: self, config: &config, targets, is_head_shared }.attach(&entries)?;
        self.follow_vocabulary(folder)?;
        let is_merged = |role| self.outside_layers(role).is_some_and(|weight| weight.is_merged());
        let may_differ = is_merged(Role::Embedding) || is_merged(Role::Head);
        if lacks_head && !(may_differ && self.has_trained_head()?) {
            self.weights.retain(|weight| weight.spec.role != Role::Head || weight.spec.site.draft);
        }
        Ok(())
    }

    /// Gives the config the size of an embedding that an adapter has resized.
    fn follow_vocabulary(&mut self, folder: &AdapterFolder) -> Result<(), Error> {
        let Some(embedding) = self.outside_layers(Role::Embedding) else { return Ok(()) };
        let [vocab, _] = embedding.matrix();
        let was_resized = embedding.merge.as_ref().is_some_and(|merge| merge.stored.matrix()[0] != vocab);
        let is_table = |role| matches!(role, Role::Embedding | Role::Head);
        let mut tables =
            self.weights.iter().filter(|weight| is_table(weight.spec.role) && (weight.is_merged() || was_resized));
        if let Some(other) = tables.find(|weight| weight.spec.is_matrix() && weight.matrix()[0] != vocab) {
            let problem = format!(
                "leaves {} with {vocab} rows and {} with {}. Save the adapter with both, by save_embedding_layers=True",
                embedding.spec.name,
                other.spec.name,
                other.matrix()[0]
            );
            let file = self.checkpoint.store.describe(&folder.weights);
            return Err(narrowcast_checkpoint::Error::invalid(file, problem).into());
        }
        if !was_resized {
            return Ok(());
        }
        if let Some(architecture) = &mut self.architecture {
            architecture.vocab = vocab;
        }
        let config = &mut self.checkpoint.config;
        if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
            text_config.insert("vocab_size".into(), vocab.into());
        }
        if config.contains_key("vocab_size") || !config.contains_key("text_config") {
            config.insert("vocab_size".into(), vocab.into());
        }
        Ok(())
    }
}

struct Attachment<'a, 'b> {
    model: &'a mut Model<'b>,
    config: &'a AdapterConfig,
    targets: Targets,
    /// Whether the head and the embedding were one parameter in training.
    is_head_shared: bool,
}

impl Attachment<'_, '_> {
    fn attach(&mut self, entries: &Entries) -> Result<(), Error> {
        for (parameter, tensor) in &entries.replacements {
            let target = self.target(parameter, tensor)?;
            self.replace(&target, tensor)?;
            let is_copy = self.config.trains_copy_of(parameter.trim_end_matches(".weight"));
            if let Some(partner) = self.unnamed_partner(&target, &entries.replacements, "").filter(|_| !is_copy) {
                self.replace(&partner, tensor)?;
            }
        }
        for (module, tensor) in &entries.token_rows {
            let target = self.target(&format!("{module}.weight"), tensor)?;
            let step = self.token_step(module, &target, tensor)?;
            let partner = self.unnamed_partner(&target, &entries.token_rows, ".weight");
            for weight in target.weights.iter().chain(partner.iter().flat_map(|partner| &partner.weights)) {
                self.model.weights[weight.place].add_step(step.clone());
            }
        }
        for ((module, _), factors) in &entries.factors {
            self.add_factors(module, factors)?;
        }
        Ok(())
    }

    fn fault(&self, tensor: &Tensor, problem: String) -> Error {
        Error::tensor(&self.model.checkpoint, tensor, problem)
    }

    fn target(&self, parameter: &str, tensor: &Tensor) -> Result<Target, Error> {
        self.find(parameter).ok_or_else(|| {
            self.fault(
                tensor,
                format!("finds no target: {} has no {parameter}. {OWN_BASE}", self.model.checkpoint.store.name()),
            )
        })
    }

    fn find(&self, parameter: &str) -> Option<Target> {
        self.targets.find(self.model, parameter)
    }

    /// The head, for the embedding that it shared a parameter with, or the other way round, unless the adapter has a
    /// tensor for that too. The keys of `named` become parameters with `suffix`.
    fn unnamed_partner(&self, target: &Target, named: &BTreeMap<String, Tensor>, suffix: &str) -> Option<Target> {
        let role = match self.model.weights[target.weights[0].place].spec.role {
            Role::Embedding => Role::Head,
            Role::Head => Role::Embedding,
            _ => return None,
        };
        let name = &self.model.outside_layers(role).filter(|_| self.is_head_shared)?.spec.name;
        let partner = self.targets.single(self.model, name, name)?;
        let mut others = named.keys().filter_map(|key| self.find(&format!("{key}{suffix}")));
        let is_named = others.any(|other| other.weights[0].place == partner.weights[0].place);
        (!is_named).then_some(partner)
    }

    /// A view of a tensor that must have this shape, in rows of `columns` values.
    fn view(&self, tensor: &Tensor, shape: &[usize], columns: usize, target: &Target) -> Result<View, Error> {
        if tensor.shape != shape || shape.contains(&0) {
            let problem = format!(
                "has shape {:?}, where its config and the base's {} imply {shape:?}. {OWN_BASE}",
                tensor.shape, target.parameter
            );
            return Err(self.fault(tensor, problem));
        }
        View::of(&self.model.checkpoint, tensor, columns)
    }

    fn stacks_are_transposed(&self) -> bool {
        self.model.family.is_some_and(|family| family.expert_storage == ExpertStorage::StackedAndTransposed)
    }

    fn replace(&mut self, target: &Target, tensor: &Tensor) -> Result<(), Error> {
        let [rows, columns] = target.matrix;
        let Some(experts) = target.experts else {
            let place = target.weights[0].place;
            let spec = &mut self.model.weights[place].spec;
            let mut shape = spec.shape.clone();
            // Added tokens give these two more rows.
            if let (Role::Embedding | Role::Head, [vocab, _], [trained_vocab, _]) =
                (spec.role, &mut shape[..], &tensor.shape[..])
            {
                *vocab = *trained_vocab;
            }
            let values = self.view(tensor, &shape, columns, target)?;
            let weight = &mut self.model.weights[place];
            weight.replace(values);
            weight.spec.shape = shape;
            return Ok(());
        };
        let is_transposed = self.stacks_are_transposed();
        let [stored_rows, stored_columns] = if is_transposed { [columns, rows] } else { [rows, columns] };
        let stack = self.view(tensor, &[experts, stored_rows, stored_columns], stored_columns, target)?;
        for weight in &target.weights {
            let stored = stack.skip_rows(weight.expert * stored_rows);
            let upright = if is_transposed { stored.transposed(stored_rows) } else { stored };
            self.model.weights[weight.place].replace(upright.skip_rows(weight.first_row));
        }
        Ok(())
    }

    fn token_step(&self, module: &str, target: &Target, tensor: &Tensor) -> Result<Step, Error> {
        let [vocab, columns] = target.matrix;
        let ids = self.config.trained_tokens(module).unwrap_or_default();
        let values = self.view(tensor, &[ids.len(), columns], columns, target)?;
        if let Some(id) = ids.iter().find(|&&id| id >= vocab) {
            let problem = format!(
                "is for token {id}, and the base has {vocab} tokens. Save the adapter with save_embedding_layers=True"
            );
            return Err(self.fault(tensor, problem));
        }
        Ok(Step::ReplaceRows { rows: ids.into(), values })
    }

    fn add_factors(&mut self, module: &str, factors: &Factors) -> Result<(), Error> {
        let (Some(a), Some(b)) = (&factors.a, &factors.b) else {
            let mut present = [&factors.a, &factors.b, &factors.magnitudes, &factors.bias].into_iter().flatten();
            let tensor = present.next().expect("factors are listed for a tensor");
            return Err(self.fault(tensor, format!("lacks a lora_A or a lora_B beside it. {SAVE_AGAIN}")));
        };
        if factors.magnitudes.is_some() != self.config.use_dora {
            let problem = format!("disagrees with use_dora on whether it has a magnitude vector. {SAVE_AGAIN}");
            return Err(self.fault(a, problem));
        }
        let target = self.target_of_factors(module, [a, b])?;
        let is_parameter = target.experts.is_some() || self.config.targets_parameter(&target.parameter);
        let (rank, scale) = self.config.rank_and_scale(if is_parameter { &target.parameter } else { module });

        // In a stack, `A` has each expert's ranks together, and `B` has each rank's experts together.
        let experts = target.experts.unwrap_or(1);
        let all_ranks = rank.saturating_mul(experts);
        let [rows, columns] = target.matrix;
        let [outputs, inputs] = if factors.is_embedding { [columns, rows] } else { [rows, columns] };
        let a_view = self.view(a, &[all_ranks, inputs], inputs, &target)?;
        let b_view = self.view(b, &[outputs, all_ranks], all_ranks, &target)?;
        let norms = factors.magnitudes.as_ref().map(|tensor| self.view(tensor, &[outputs], 1, &target)).transpose()?;
        for TargetWeight { place, expert, first_row } in &target.weights {
            let weight = &mut self.model.weights[*place];
            if factors.is_embedding {
                weight.add_step(Step::AddProduct {
                    left: a_view.transposed(rank),
                    right: b_view.transposed(outputs),
                    scale,
                });
                if let Some(norms) = norms.clone() {
                    weight.add_step(Step::SetColumnNorms { norms, factors: Arc::default() });
                }
            } else {
                let left = b_view.skip_rows(*first_row).every_column(*expert, experts);
                weight.add_step(Step::AddProduct { left, right: a_view.skip_rows(expert * rank), scale });
                if let Some(norms) = &norms {
                    weight.add_step(Step::SetRowNorms(norms.skip_rows(*first_row)));
                }
            }
        }
        if let Some(bias) = &factors.bias {
            let target = self.target(&format!("{module}.bias"), bias)?;
            let values = self.view(bias, &target.matrix[..1], 1, &target)?;
            self.model.weights[target.weights[0].place].add_step(Step::Add { values, scale });
        }
        Ok(())
    }

    /// PEFT does not save which stack of a module some factors are for, so their shapes tell.
    fn target_of_factors(&self, module: &str, [a, b]: [&Tensor; 2]) -> Result<Target, Error> {
        let matrix = [b.shape.first().copied(), a.shape.last().copied()];
        let stacks = [INPUT_STACK, DOWN_STACK].into_iter().filter_map(|leaf| self.find(&format!("{module}.{leaf}")));
        let stacks: Vec<_> = stacks.collect();
        let target = if stacks.is_empty() {
            Some(self.target(&format!("{module}.weight"), a)?)
        } else {
            stacks.into_iter().find(|stack| stack.matrix.map(Some) == matrix)
        };
        let has_known_layout = self.config.has_known_stack_layout() || self.stacks_are_transposed();
        let target = target.filter(|target| target.experts.is_none() || has_known_layout);
        target.ok_or_else(|| {
            let problem = "fits no stack of experts, or is from a PEFT before 0.20, which may have laid it out otherwise. \
                           Check the base, or merge it with the PEFT that trained it";
            self.fault(a, problem.into())
        })
    }
}
