//! The operations of a forward pass. Inputs are windows onto wider matrices, so that strides count.

use narrowcast_codec::{Element, Encoding, Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{
    AttentionOperands, Backend, DeltaRuleOperands, Gate, IndexerOperands, Normalization, Product, Rotation,
    RouterOperands, WeightOperand,
};

use super::{Bench, ExerciseResult, Match, ROUNDING, noise};
use crate::driver::Result;

impl<B: Backend> Bench<'_, B> {
    pub(super) fn weights(&mut self) -> Result<()> {
        let backend = self.backend;
        let tokens = self.tokens;
        let rows = 128..128 + 27 * self.size;
        let columns = 32 * self.size;
        let values = noise(1, rows.len() * columns);
        let scales = noise(2, rows.len() * self.size);
        let halves = Vec::from_iter(values.iter().map(|value| (value.to_bits() >> 16) as u16));
        let codes = Vec::from_iter(values.iter().map(|value| (value.to_bits() >> 14) as u8 & !1));
        let every_pattern = Vec::from_iter(0..=u16::MAX);
        let input = self.noise(3, tokens, columns + 3)?;
        let bias = self.noise(4, 1, rows.end)?;
        for (encoding, bytes) in [
            (Encoding::Plain(Element::Bf16), bytemuck::cast_slice(&halves)),
            (Encoding::Plain(Element::F16), bytemuck::cast_slice(&halves)),
            (Encoding::Plain(Element::F32), bytemuck::cast_slice(&values)),
            (Encoding::Transposed(Element::Bf16), bytemuck::cast_slice(&halves)),
            (Encoding::Quantized { format: Format::fp8_in_blocks([48, 128]), scales: &scales }, &codes[..]),
            (Encoding::Quantized { format: Format::fp8_in_blocks([1, columns]), scales: &scales }, &codes[..]),
            (Encoding::Quantized { format: Format::Mxfp4, scales: &scales }, &codes[..codes.len() / 2]),
        ] {
            let stored = Stored { encoding, rows: rows.clone(), columns, bytes };
            self.record("decode", Match::Exact, &backend.decode(&stored)?)?;
            let staged = backend.stage(&stored)?;
            let mut output = backend.zeros(tokens, rows.len() + 2)?;
            let second = staged
                .as_ref()
                .map_or(WeightOperand::Stored(stored.clone()), |staged| WeightOperand::Staged(staged, rows.clone()));
            let products = [
                Product { tokens: tokens / 2..tokens, weight: second, column: 2, bias: Some(bias.view()) },
                Product { tokens: 0..tokens / 2, weight: WeightOperand::Stored(stored), column: 0, bias: None },
            ];
            let products = Vec::from_iter(products.into_iter().rev().filter(|product| !product.tokens.is_empty()));
            backend.linear(input.view().columns(3, columns), &products, &mut output)?;
            self.near("linear", output)?;
        }
        let bytes = bytemuck::cast_slice(&every_pattern);
        let ones = [1.0; 4096 * 2];
        for (encoding, columns) in [
            (Encoding::Plain(Element::F16), 1 << 16),
            (Encoding::Quantized { format: Format::fp8_in_blocks([1, 128]), scales: &ones }, 1 << 17),
            (Encoding::Quantized { format: Format::Mxfp4, scales: &ones }, 1 << 18),
        ] {
            self.record("decode", Match::Exact, &backend.decode(&Stored { encoding, rows: 0..1, columns, bytes })?)?;
        }
        // At full size, every finite BF16 value up to 2^126, with its ties and subnormals.
        let step = if self.size > 2 { 1 } else { 254 };
        let ladder = (0..0x7F00_u32).step_by(step).map(|bits| f32::from_bits(bits << 16 | (bits % 3 / 2) << 31));
        let ladder = backend.upload(ladder.collect(), 128)?;
        let float = ScaleRule::Float;
        let power = ScaleRule::PowerOfTwo;
        for rounding in [
            Rounding { format: Format::Mxfp4, rule: ScaleRule::PowerOfTwo },
            Rounding::fp8_in_groups(48, power),
            Rounding { format: Format::Fp8Channel, rule: float },
        ] {
            for input in [input.view().columns(1, columns), ladder.view()] {
                self.record("round", Match::Exact, &backend.round(input, rounding)?)?;
            }
        }
        Ok(())
    }

    pub(super) fn tokens(&mut self) -> Result<()> {
        let backend = self.backend;
        let size = 14 * self.size;
        let wide = self.noise(5, self.tokens, 4 * size + 1)?;
        let weights = self.noise(6, 2, size)?;
        let [left, right] = [1, 1 + 2 * size].map(|first| wide.view().columns(first, 2 * size));
        for bias in [None, Some(weights.view().rows(1..2))] {
            let norm = Normalization { weight: weights.view().rows(0..1), offset: 1.0, epsilon: 1e-5, bias };
            self.near("normalize", backend.normalize(left, &norm)?)?;
            let mut heads = backend.splice(&[left])?;
            let frequencies = [1.0, 0.31, 0.02, 1e-4, 0.0];
            let rotation = Rotation {
                head_size: size,
                start: 3,
                frequencies: &frequencies,
                magnitude: 1.1,
                interleaved: bias.is_some(),
            };
            backend.rotate(&mut heads, self.sequences, &rotation)?;
            self.near("rotate", heads)?;
            let mut scaled = backend.splice(&[right])?;
            backend.scale(&mut scaled, 3.0, bias.map(|_| 2.0))?;
            self.near("scale", scaled)?;
        }
        for (kind, gates) in [(Gate::Silu, left), (Gate::GeluTanh, left), (Gate::Sigmoid, left.columns(2, 1))] {
            self.near("gate", backend.gate(kind, gates, right)?)?;
        }
        self.near("clamped_gate", backend.clamped_gate(left, 1.702, 0.9)?)
    }

    pub(super) fn attention(&mut self) -> Result<()> {
        let key_size = 5 + 2 * self.size;
        let size = 3 + self.size;
        let [queries, keys, values] = [7, 8, 9].map(|seed| self.noise(seed, self.tokens, 6 * key_size + 1));
        let queries = queries?;
        let keys = keys?;
        let values = values?;
        let sinks = self.noise(10, 1, 6)?;
        // Small whole numbers make the indexer's ranks exact, and full of ties.
        let ranking = Vec::from_iter(noise(11, self.tokens * 15).iter().map(|value| (2.0 * value).round() + 0.0));
        let ranking = self.backend.upload(ranking, 15)?;
        for (heads, kv_heads, window, kept) in [(6, 2, None, None), (4, 2, Some(5), None), (2, 2, None, Some(6))] {
            let [own, shared, weights] =
                [(0, 9), (9, 3), (12, 3)].map(|(first, count)| ranking.view().columns(first, count));
            let attention = AttentionOperands {
                queries: queries.view().columns(1, heads * key_size),
                keys: keys.view().columns(1, kv_heads * key_size),
                values: values.view().columns(1, kv_heads * size),
                heads,
                kv_heads,
                scale: 0.7,
                cap: window.map(|_| 3.0),
                window,
                sinks: window.map(|_| sinks.view().columns(0, heads)),
                indexer: kept.map(|kept| IndexerOperands { queries: own, keys: shared, weights, kept }),
            };
            self.near("attend", self.backend.attend(self.sequences, &attention)?)?;
        }
        Ok(())
    }

    pub(super) fn delta_net(&mut self) -> Result<()> {
        let key_size = 9 * self.size;
        let size = 2 + 7 * self.size;
        let width = 4 * key_size + 4 * size;
        let wide = self.noise(12, self.tokens, width + 8)?;
        let taps = self.noise(13, 1, 4 * width)?;
        let rates = self.noise(14, 2, 4)?;
        let channels = wide.view().columns(8, width);
        let gates = wide.view().columns(0, 8);
        self.near("convolve", self.backend.convolve(channels, self.sequences, taps.view())?)?;
        let rule = DeltaRuleOperands {
            channels,
            gates,
            decay: rates.view().rows(0..1),
            step_bias: rates.view().rows(1..2),
            key_heads: 2,
            key_size,
        };
        self.near("delta_rule", self.backend.delta_rule(self.sequences, &rule)?)
    }

    pub(super) fn choices(&mut self) -> Result<()> {
        let backend = self.backend;
        let count = 12 * self.size;
        // Quarters, so that there are ties and no near ones.
        let logits = backend.upload(
            noise(15, self.tokens * 2 * count).iter().map(|value| (4.0 * value).round() / 4.0 + 0.0).collect(),
            2 * count,
        )?;
        let [source, candidate] = [0, count].map(|first| logits.view().columns(first, count));
        let bias = self.noise(16, 1, count)?;
        for (sigmoid, renormalize) in [(false, false), (false, true), (true, true), (true, false)] {
            let (bias, groups) = if sigmoid { (Some(bias.view()), [4, 2]) } else { (None, [1, 1]) };
            let routes =
                backend.route(source, &RouterOperands { chosen: 3, sigmoid, bias, groups, renormalize, scale: 2.5 })?;
            self.outcomes.push(ExerciseResult(
                "route: experts",
                Match::Exact,
                routes.experts.iter().map(|&expert| expert as f32).collect(),
            ));
            self.outcomes.push(ExerciseResult("route: weights", Match::Within(ROUNDING), routes.weights));
        }
        let targets = Vec::from_iter((0..self.tokens).map(|token| (token % 5 != 4).then_some(token * 7 % (count + 3))));
        let sums = backend.compare_logits([source, candidate], &targets)?;
        let choices =
            sums.iter().flat_map(|sums| [sums.peak, sums.best.map(|best| best as f32), sums.target]).flatten();
        self.outcomes.push(ExerciseResult("compare_logits: peaks", Match::Exact, choices.collect()));
        self.outcomes.push(ExerciseResult(
            "compare_logits: KL",
            Match::Within(ROUNDING),
            sums.iter().map(|sums| sums.divergence() as f32).collect(),
        ));
        self.outcomes.push(ExerciseResult("distances", Match::Within(ROUNDING), backend.distances(source, candidate)?));
        Ok(())
    }
}
