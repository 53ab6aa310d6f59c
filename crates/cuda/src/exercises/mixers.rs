//! The operations that mix tokens.

use narrowcast_compute::{
    AttentionOperands, Backend, DeltaRuleOperands, IndexerOperands, PooledKeys, PoolingOperands, StateSpaceOperands,
};

use super::bench::{Bench, noise};
use crate::driver::Result;

impl<B: Backend> Bench<'_, B> {
    pub(super) fn attention(&mut self) -> Result<()> {
        let key_size = 5 + 2 * self.size;
        let value_size = 3 + self.size;
        let width = 6 * key_size + 1;
        let queries = self.noise(7, self.tokens, width)?;
        let keys = self.noise(8, self.tokens, width)?;
        let values = self.noise(9, self.tokens, width)?;
        let sinks = self.noise(10, 1, 6)?;
        // Small whole numbers make the indexer's ranks exact, and full of ties. Adding zero turns -0 into 0.
        let ranking = Vec::from_iter(noise(11, self.tokens * 15).iter().map(|value| (2.0 * value).round() + 0.0));
        let ranking = self.backend.upload(ranking, 15)?;
        for (heads, kv_heads, window, kept) in [(6, 2, None, None), (4, 2, Some(5), None), (2, 2, None, Some(6))] {
            let indexer = kept.map(|kept| IndexerOperands {
                queries: ranking.view().columns(0, 9),
                keys: ranking.view().columns(9, 3),
                weights: ranking.view().columns(12, 3),
                kept,
            });
            let attention = AttentionOperands {
                queries: queries.view().columns(1, heads * key_size),
                keys: keys.view().columns(1, kv_heads * key_size),
                values: values.view().columns(1, kv_heads * value_size),
                heads,
                kv_heads,
                scale: 0.7,
                cap: window.map(|_| 3.0),
                window,
                sinks: window.map(|_| sinks.view().columns(0, heads)),
                pooled: None,
                indexer,
            };
            self.record_near("attend", self.backend.attend(self.sequences, &attention)?)?;
            if let Some(indexer) = attention.indexer {
                let pooled = |ratio| Some(PooledKeys { entries: values.view().columns(1, key_size), ratio });
                let keys = keys.view().columns(1, key_size);
                let dense = AttentionOperands {
                    keys,
                    values: keys,
                    kv_heads: 1,
                    window: Some(4),
                    pooled: pooled(7),
                    indexer: None,
                    ..attention
                };
                let sparse = AttentionOperands {
                    pooled: pooled(2),
                    indexer: Some(IndexerOperands { kept: 3, ..indexer }),
                    ..dense
                };
                for attention in [dense, sparse] {
                    self.record_near("attend", self.backend.attend(self.sequences, &attention)?)?;
                }
            }
        }
        let bias = self.noise(12, 3, 2 * key_size)?;
        for overlaps in [false, true] {
            let [values, logits] = [&values, &keys].map(|matrix| matrix.view().columns(1, bias.columns));
            let pooling = PoolingOperands { values, logits, position_bias: bias.view(), overlaps };
            self.record_near("pool", self.backend.pool(self.sequences, &pooling)?)?;
        }
        Ok(())
    }

    pub(super) fn recurrences(&mut self) -> Result<()> {
        let key_size = 9 * self.size;
        let value_size = 2 + 7 * self.size;
        let width = 4 * key_size + 4 * value_size;
        let wide = self.noise(12, self.tokens, width + 8)?;
        let taps = self.noise(13, 1, 4 * width)?;
        let rates = self.noise(14, 3, 4)?;
        let channels = wide.view().columns(8, width);
        let gates = wide.view().columns(0, 8);
        for bias in [None, Some(taps.view().columns(1, width))] {
            self.record_near("convolve", self.backend.convolve(channels, self.sequences, taps.view(), bias)?)?;
        }
        let space = StateSpaceOperands {
            channels,
            steps: gates.columns(1, 4),
            decay: rates.view().rows(0..1),
            step_bias: rates.view().rows(1..2),
            skip: rates.view().rows(2..3),
            groups: 2,
            state_size: key_size,
            least_step: 0.3,
        };
        self.record_near("state_space", self.backend.state_space(self.sequences, &space)?)?;
        let rule = DeltaRuleOperands {
            channels,
            gates,
            decay: rates.view().rows(0..1),
            step_bias: rates.view().rows(1..2),
            key_heads: 2,
            key_size,
        };
        self.record_near("delta_rule", self.backend.delta_rule(self.sequences, &rule)?)
    }
}
