//! The places where channels can be rescaled without changing the function: one tensor's output is
//! divided, and the matching input column of every matrix that reads it is multiplied.

use crate::{Architecture, Family, Norm, Role};

/// What gives a site its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// A norm, by its weight.
    Norm(Norm),
    /// A matrix, by its rows and its bias. A routed expert's is read by that expert alone.
    Rows(Role),
}

/// A set of channels, with everything that reads them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoldSite {
    /// What writes them.
    pub writer: Writer,
    /// The matrices that read them, in every expert. A layer may lack some of these roles.
    pub readers: &'static [Role],
    /// For each input column of a reader, the writer's channel that feeds it.
    pub channels: Vec<usize>,
}

impl Architecture {
    /// The sites of one decoder layer. Those that norms write come first.
    pub fn fold_sites(&self, layer: usize) -> Vec<FoldSite> {
        use Role::*;
        let site = |writer, readers, count: usize| FoldSite { writer, readers, channels: (0..count).collect() };
        let (attention, size) = (&self.attention, self.attention.head_size);
        let before_mixer = |readers| site(Writer::Norm(crate::Norm::BeforeMixer), readers, self.hidden);
        let by_head = |writer, readers, heads: usize, size: usize, first_channel: &dyn Fn(usize) -> usize| FoldSite {
            writer,
            readers,
            channels: (0..heads * size).map(|column| first_channel(column / size) + column % size).collect(),
        };

        let readers = &[MlpGate, MlpUp, Router, ExpertGate, ExpertUp, ExpertGateUp, SharedGate, SharedUp, SharedWeight];
        let mut sites = vec![site(Writer::Norm(crate::Norm::BeforeFeedForward), readers, self.hidden)];
        if let Some(delta) = self.delta_net_at(layer) {
            sites.push(before_mixer(&[DeltaInput, DeltaGates]));
            let writer = Writer::Norm(crate::Norm::Delta);
            sites.push(by_head(writer, &[DeltaOutput], delta.value_heads, delta.value_size, &|_| 0));
        } else if let Some(latent) = &attention.latent {
            if let Some(rank) = latent.query_rank {
                sites.push(before_mixer(&[QueryLatent, KvLatent, IndexerKey, IndexerWeights]));
                sites.push(site(Writer::Norm(crate::Norm::QueryLatent), &[Query, IndexerQuery], rank));
            } else {
                sites.push(before_mixer(&[Query, KvLatent, IndexerQuery, IndexerKey, IndexerWeights]));
            }
            sites.push(site(Writer::Norm(crate::Norm::KvLatent), &[KvExpand], latent.kv_rank));
            let values = |head| head * (latent.plain_size + size) + latent.plain_size;
            sites.push(by_head(Writer::Rows(KvExpand), &[AttentionOutput], attention.heads, size, &values));
        } else {
            sites.push(before_mixer(&[Query, Key, Value]));
            let values = |head| head * attention.kv_heads / attention.heads * size;
            sites.push(by_head(Writer::Rows(Value), &[AttentionOutput], attention.heads, size, &values));
        }

        match self.experts_at(layer) {
            // gpt-oss clamps its up projection and adds one to it.
            Some(_) if self.family == Family::GptOss => {}
            Some(experts) => {
                sites.push(site(Writer::Rows(ExpertUp), &[ExpertDown], experts.width));
                sites.extend(experts.shared_width.map(|width| site(Writer::Rows(SharedUp), &[SharedDown], width)));
            }
            None => sites.extend(self.mlp_width.map(|width| site(Writer::Rows(MlpUp), &[MlpDown], width))),
        }
        sites
    }
}
