//! The tensors that an [`Architecture`] has, under their published names. Their order is that of an output's shards.

mod mixers;

use std::convert::Infallible;

use crate::architecture::Architecture;
use crate::head::Head;
use crate::layer::feed_forward::{Experts, Mlp};
use crate::layer::mixer::Mixer;
use crate::layer::{Branch, Connection, Layer, ResidualRule, Visitor};
use crate::role::Role;
use crate::tensor::{HyperPart, Norm, Parameter, Site, TensorSpec};

impl Architecture {
    /// Every tensor of the language model and its draft layers.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        let mut list = Inventory::new(self, "");
        list.weight(self.modules.embedding, Role::Embedding, &[self.vocab, self.hidden]);
        list.per_layer_embedding(self);
        for (index, layer) in self.layers.iter().enumerate() {
            list.layer(layer, Site { layer: Some(index), ..Site::default() });
        }
        list.tensors.extend(self.last_hyper_connection(self.modules.root()));
        list.norm(self.modules.final_norm, Norm::Final, self.hidden);
        list.head(self);
        for (index, draft) in self.draft_layers.iter().enumerate() {
            let site = Site { layer: Some(self.layers.len() + index), expert: None, draft: true };
            let placed = |tensor: &TensorSpec| TensorSpec { site, ..tensor.clone() };
            list.tensors.extend(draft.before.iter().map(placed));
            list.layer(&draft.layer, site);
            list.tensors.extend(draft.after.iter().map(placed));
        }
        list.tensors
    }

    /// The tensors that weigh its streams for a head, if it has several. Their names start with `prefix`.
    pub(crate) fn last_hyper_connection(&self, prefix: &str) -> Vec<TensorSpec> {
        let mut list = Inventory::new(self, prefix);
        if self.streams > 1 {
            list.hyper_connection("hc_head", 0, &[self.streams]);
        }
        list.tensors
    }
}

struct Inventory<'a> {
    hidden: usize,
    streams: usize,
    vocab: usize,
    prefix: &'a str,
    site: Site,
    tensors: Vec<TensorSpec>,
}

impl Visitor for Inventory<'_> {
    type Input = ();
    type Error = Infallible;

    fn open(&mut self, connection: &Connection) -> Result<(), Infallible> {
        let streams = self.streams;
        match connection.rule {
            ResidualRule::Add => {}
            ResidualRule::NormalizedSum(module) => self.norm(module, Norm::Sum(connection.index), self.hidden),
            ResidualRule::Hyper(stem) => {
                self.hyper_connection(stem, connection.index, &[streams, streams, streams * streams]);
            }
        }
        Ok(())
    }

    fn normalize(&mut self, branch: &Branch) -> Result<(), Infallible> {
        self.norm(branch.input_norm_module, branch.input_norm(), self.hidden);
        Ok(())
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, (): &()) -> Result<(), Infallible> {
        self.list_mixer(mixer);
        self.output_norm(branch);
        Ok(())
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, (): &()) -> Result<(), Infallible> {
        self.output_norm(branch);
        for (name, role, shape) in matrices_of(mlp, self.hidden) {
            self.linear(&format!("{}.{name}", mlp.module), role, shape, mlp.bias);
        }
        if let Some(module) = mlp.output_gate {
            self.weight(module, Role::SharedWeight, &[1, self.hidden]);
        }
        Ok(())
    }

    fn experts(&mut self, branch: &Branch, experts: &Experts, (): &()) -> Result<(), Infallible> {
        self.output_norm(branch);
        let Experts { count, mlp, .. } = *experts;
        self.router(experts);
        if let Some(latent) = experts.latent {
            let [input, output] = latent.modules;
            self.linear(input, Role::LatentInput, [latent.width, self.hidden], latent.bias);
            self.linear(output, Role::LatentOutput, [self.hidden, latent.width], latent.bias);
        }
        let matrices = matrices_of(&mlp, experts.hidden(self.hidden));
        if mlp.bias {
            for &(name, role, [rows, _]) in &matrices {
                self.tensor(&format!("{}.{name}_bias", mlp.module), role, Parameter::Bias, &[count, rows]);
            }
        }
        for expert in 0..count {
            for (name, role, shape) in &matrices {
                self.weight(&format!("{}.{expert}.{name}", mlp.module), *role, shape).site.expert = Some(expert);
            }
        }
        Ok(())
    }
}

impl<'a> Inventory<'a> {
    fn new(model: &Architecture, prefix: &'a str) -> Self {
        let Architecture { hidden, streams, vocab, .. } = *model;
        Self { hidden, streams, vocab, prefix, site: Site::default(), tensors: Vec::new() }
    }

    fn layer(&mut self, layer: &'a Layer, site: Site) {
        self.prefix = &layer.prefix;
        self.site = site;
        let Ok(()) = layer.walk(self);
        if let Some(width) = layer.per_layer_input {
            self.weight("per_layer_input_gate", Role::PerLayerGate, &[width, self.hidden]);
            self.weight("per_layer_projection", Role::PerLayerOutput, &[self.hidden, width]);
            self.norm("post_per_layer_input_norm", Norm::PerLayerOutput, self.hidden);
        }
        if layer.has_scalar {
            self.tensor("layer_scalar", Role::LayerScalar, Parameter::Weight, &[1]);
        }
        self.prefix = "";
        self.site = Site::default();
    }

    fn tensor(&mut self, name: &str, role: Role, parameter: Parameter, shape: &[usize]) -> &mut TensorSpec {
        let spec = TensorSpec::new(format!("{}{name}", self.prefix), role, shape);
        self.tensors.push(TensorSpec { parameter, site: self.site, ..spec });
        self.tensors.last_mut().expect("one was just pushed")
    }

    fn weight(&mut self, module: &str, role: Role, shape: &[usize]) -> &mut TensorSpec {
        self.tensor(&format!("{module}.weight"), role, Parameter::Weight, shape)
    }

    fn norm(&mut self, module: &str, norm: Norm, size: usize) {
        self.weight(module, Role::Norm, &[size]).parameter = Parameter::Norm(norm);
    }

    fn output_norm(&mut self, branch: &Branch) {
        if let Some((module, norm)) = branch.output_norm_module.zip(branch.output_norm()) {
            self.norm(module, norm, self.hidden);
        }
    }

    fn linear(&mut self, module: &str, role: Role, shape: [usize; 2], bias: bool) {
        self.weight(module, role, &shape);
        if bias {
            self.tensor(&format!("{module}.bias"), role, Parameter::Bias, &shape[..1]);
        }
    }

    fn router(&mut self, experts: &Experts) {
        let count = experts.count;
        self.linear(experts.router, Role::Router, [count, self.hidden], experts.router_bias);
        if let Some(name) = experts.choice_bias {
            self.tensor(name, Role::Router, Parameter::ChoiceBias, &[count]);
        }
        if let Some((name, chosen)) = experts.table {
            self.tensor(name, Role::Router, Parameter::ExpertTable, &[self.vocab, chosen]);
        }
        if let Some(name) = experts.router_norm {
            self.tensor(name, Role::Norm, Parameter::Norm(Norm::Router), &[self.hidden]);
        }
        if let Some(name) = experts.expert_scale {
            self.tensor(name, Role::Router, Parameter::ExpertScale, &[count]);
        }
    }

    /// `logits` has how many there are of each kind.
    fn hyper_connection(&mut self, stem: &str, index: u8, logits: &[usize]) {
        let rows = logits.iter().sum();
        let parts = [
            ("fn", HyperPart::Projection, &[rows, self.streams * self.hidden][..]),
            ("base", HyperPart::Base, &[rows]),
            ("scale", HyperPart::Scale, &[logits.len()]),
        ];
        for (leaf, part, shape) in parts {
            self.tensor(&format!("{stem}_{leaf}"), Role::HyperConnection, Parameter::Hyper(index, part), shape);
        }
    }

    fn head(&mut self, model: &Architecture) {
        let hidden = self.hidden;
        match model.head {
            Head::Tokens => self.weight(model.modules.head, Role::Head, &[model.vocab, hidden]).optional = model.tied,
            Head::Scores(scores) if scores.has_hidden_layer => {
                self.linear("score.0", Role::ScoreInput, [hidden, hidden], scores.bias);
                self.linear("score.2", Role::Score, [scores.labels, hidden], scores.bias);
            }
            Head::Scores(scores) => self.linear("score", Role::Score, [scores.labels, hidden], scores.bias),
            Head::Embedding => {}
        }
    }

    fn per_layer_embedding(&mut self, model: &Architecture) {
        let Some((rows, width)) = model.per_layer_vocab.zip(model.layers[0].per_layer_input) else { return };
        let within = |module: &str| format!("{}{module}", model.modules.root());
        let all_layers = model.layers.len() * width;
        self.weight(&within("embed_tokens_per_layer"), Role::PerLayerEmbedding, &[rows, all_layers]);
        self.weight(&within("per_layer_model_projection"), Role::PerLayerProjection, &[all_layers, self.hidden]);
        self.norm(&within("per_layer_projection_norm"), Norm::PerLayerInput, width);
    }
}

fn matrices_of(mlp: &Mlp, hidden: usize) -> Vec<(&'static str, Role, [usize; 2])> {
    let inputs = mlp.input_projections().into_iter().map(|(input, rows)| (input, [rows, hidden]));
    let all = inputs.chain([(mlp.down(), [hidden, mlp.width])]);
    all.map(|(projection, shape)| (projection.name, projection.role, shape)).collect()
}
