//! Where smoothing scales can be applied without changing the model's function: one tensor's output channels are
//! divided, and the matching input columns of every matrix that reads them are multiplied.

use std::convert::Infallible;

use crate::layer::compressed::CompressedAttention;
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{LatentAttention, Mixer};
use crate::layer::{Branch, Layer, Visitor};
use crate::role::Role;
use crate::tensor::Norm;

/// What gives a site its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Producer {
    /// A norm, by its weight.
    Norm(Norm),
    /// A matrix, by its rows and its bias. A routed expert's is read by that expert alone.
    Rows(Role),
}

/// A set of channels, with everything that reads them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SmoothingSite {
    /// What gives them.
    pub producer: Producer,
    /// The matrices that read them, in every expert.
    pub consumers: Vec<Role>,
    /// For each input column of a consumer, the producer's channel that feeds it.
    pub channels: Vec<usize>,
}

impl Layer {
    /// Its sites, in a model whose stream is `hidden` wide. Those that norms produce come first.
    pub fn smoothing_sites(&self, hidden: usize) -> Vec<SmoothingSite> {
        let mut finder = SiteFinder { hidden, sites: Vec::new() };
        let Ok(()) = self.walk(&mut finder);
        finder.sites.sort_by_key(|site| matches!(site.producer, Producer::Rows(_)));
        finder.sites
    }
}

struct SiteFinder {
    hidden: usize,
    sites: Vec<SmoothingSite>,
}

impl Visitor for SiteFinder {
    /// The index of the site that the branch's norm produces.
    type Input = usize;
    type Error = Infallible;

    fn normalize(&mut self, branch: &Branch) -> Result<usize, Infallible> {
        Ok(self.add(Producer::Norm(branch.input_norm()), &[], 0..self.hidden))
    }

    fn mixer(&mut self, _: &Branch, mixer: &Mixer, &input: &usize) -> Result<(), Infallible> {
        let columns = 0..mixer.output_width();
        match mixer {
            Mixer::Attention(attention) => {
                self.sites[input].consumers.extend(attention.input_projections().into_iter().map(|(_, role, _)| role));
                // A norm after the value projection would undo no scale but one for the whole head.
                if attention.normalizes_values {
                    return Ok(());
                }
                let [queries, keys, _] = attention.input_rows();
                let (producer, first) =
                    if attention.is_fused { (Role::QueryKeyValue, queries + keys) } else { (Role::Value, 0) };
                let size = attention.head_size;
                let value_head = |column: usize| column / size * attention.kv_heads / attention.heads;
                let channels = columns.map(|column| first + value_head(column) * size + column % size);
                self.add(Producer::Rows(producer), &[Role::AttentionOutput], channels);
            }
            Mixer::Latent(latent) => {
                self.latents(latent, input);
                // Each head's rows are its key's plain part, then its value.
                let first_value = |head: usize| head * (latent.plain_size + latent.value_size) + latent.plain_size;
                let channels =
                    columns.map(|column| first_value(column / latent.value_size) + column % latent.value_size);
                self.add(Producer::Rows(Role::KvExpand), &[Role::AttentionOutput], channels);
            }
            Mixer::Compressed(compressed) => {
                self.compressed_attention(compressed, input);
                self.add(Producer::Rows(Role::GroupedOutput), &[Role::AttentionOutput], columns);
            }
            Mixer::Mamba(_) => {
                self.sites[input].consumers.push(Role::MambaInput);
                self.add(Producer::Norm(Norm::Mamba), &[Role::MambaOutput], columns);
            }
            Mixer::DeltaNet(delta) => {
                self.sites[input].consumers.extend(delta.input_projections().into_iter().map(|(_, role, _)| role));
                // One norm serves every head.
                let channels = columns.map(|column| column % delta.value_size);
                self.add(Producer::Norm(Norm::Delta), &[Role::DeltaOutput], channels);
            }
        }
        Ok(())
    }

    fn mlp(&mut self, _: &Branch, mlp: &Mlp, &input: &usize) -> Result<(), Infallible> {
        self.feed_forward_input(mlp, input);
        self.feed_forward_output(mlp);
        Ok(())
    }

    fn experts(&mut self, _: &Branch, experts: &Experts, &input: &usize) -> Result<(), Infallible> {
        if experts.router_norm.is_none() {
            self.sites[input].consumers.push(Role::Router);
        }
        match experts.latent {
            Some(_) => self.sites[input].consumers.push(Role::LatentInput),
            None => self.feed_forward_input(&experts.mlp, input),
        }
        self.feed_forward_output(&experts.mlp);
        Ok(())
    }
}

impl SiteFinder {
    /// Gives the new site's index.
    fn add(&mut self, producer: Producer, consumers: &[Role], channels: impl Iterator<Item = usize>) -> usize {
        self.sites.push(SmoothingSite { producer, consumers: consumers.to_vec(), channels: channels.collect() });
        self.sites.len() - 1
    }

    fn latents(&mut self, latent: &LatentAttention, input: usize) {
        self.sites[input].consumers.push(Role::KvLatent);
        let mut query_input = input;
        if let Some(rank) = latent.query_rank {
            self.sites[input].consumers.push(Role::QueryLatent);
            query_input = self.add(Producer::Norm(Norm::QueryLatent), &[], 0..rank);
        }
        self.sites[query_input].consumers.push(Role::Query);
        if latent.indexer.is_some() {
            self.sites[query_input].consumers.push(Role::IndexerQuery);
            self.sites[input].consumers.extend([Role::IndexerKey, Role::IndexerWeights]);
        }
        self.add(Producer::Norm(Norm::KvLatent), &[Role::KvExpand], 0..latent.kv_rank);
    }

    fn compressed_attention(&mut self, attention: &CompressedAttention, input: usize) {
        self.sites[input].consumers.extend([Role::QueryLatent, Role::KvLatent]);
        let latent = self.add(Producer::Norm(Norm::QueryLatent), &[Role::Query], 0..attention.query_rank);
        if attention.compressor.is_some() {
            self.sites[input].consumers.extend([Role::CompressorValue, Role::CompressorGate]);
        }
        if attention.indexer.is_some() {
            self.sites[input].consumers.extend([Role::IndexerValue, Role::IndexerGate, Role::IndexerWeights]);
            self.sites[latent].consumers.push(Role::IndexerQuery);
        }
    }

    fn feed_forward_input(&mut self, mlp: &Mlp, input: usize) {
        let consumers = &mut self.sites[input].consumers;
        consumers.extend(mlp.input_projections().iter().map(|(projection, _)| projection.role));
        consumers.extend(mlp.output_gate.map(|_| Role::SharedWeight));
    }

    fn feed_forward_output(&mut self, mlp: &Mlp) {
        match mlp.layout {
            _ if mlp.is_clamped => {}
            MlpLayout::Gated { up, down, .. } => _ = self.add(Producer::Rows(up.role), &[down.role], 0..mlp.width),
            MlpLayout::Fused { gate_up, down } => {
                self.add(Producer::Rows(gate_up.role), &[down.role], mlp.width..2 * mlp.width);
            }
            // The up projection is squared, or clamped and shifted, so the output is not linear in those rows.
            MlpLayout::Ungated { .. } | MlpLayout::Interleaved { .. } => {}
        }
    }
}
