//! The operations of a forward pass. Inputs are windows onto wider matrices, so that strides count.

use narrowcast_codec::{Element, Encoding, Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{
    Backend, Gate, HyperOperands, Normalization, Product, Rotation, RouterOperands, Routes, Score, WeightOperand,
};

use super::bench::{Bench, Match, noise};
use crate::driver::Result;

impl<B: Backend> Bench<'_, B> {
    /// Decodes each encoding, and multiplies by it both as stored and as staged.
    pub(super) fn products(&mut self) -> Result<()> {
        let backend = self.backend;
        let tokens = self.tokens;
        let rows = 128..128 + 27 * self.size;
        let columns = 32 * self.size;
        let values = noise(1, rows.len() * columns);
        let scales = noise(2, rows.len() * self.size);
        let halves = Vec::from_iter(values.iter().map(|value| (value.to_bits() >> 16) as u16));
        // Without its lowest bit, no code is E4M3's NaN.
        let codes = Vec::from_iter(values.iter().map(|value| (value.to_bits() >> 14) as u8 & !1));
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
            self.record("decode", Match::Exact, &backend.decode(&[stored.clone(), stored.clone()])?)?;
            let staged = backend.stage(&stored)?;
            let mut output = backend.zeros(tokens, rows.len() + 2)?;
            let product = |tokens, weight, column, bias| Product { tokens, weight, column, bias };
            // The first two are alike, and so are one batch.
            let mut products = vec![
                product(0..tokens / 5, WeightOperand::Staged(&staged), 2, Some(bias.view())),
                product(tokens / 5..tokens / 2, WeightOperand::Stored(stored.clone()), 2, Some(bias.view())),
                product(tokens / 2..tokens, WeightOperand::Stored(stored), 0, None),
            ];
            products.retain(|product| !product.tokens.is_empty());
            backend.linear(input.view().columns(3, columns), &products, &mut output)?;
            self.record_near("linear", output)?;
        }
        Ok(())
    }

    /// Decodes every bit pattern of F16, FP8 and FP4.
    pub(super) fn every_code(&mut self) -> Result<()> {
        let backend = self.backend;
        let every_pattern = Vec::from_iter(0..=u16::MAX);
        let bytes = bytemuck::cast_slice(&every_pattern);
        let ones = vec![1.0; 1 << 14];
        for (encoding, columns) in [
            (Encoding::Plain(Element::F16), 1 << 16),
            (Encoding::Quantized { format: Format::fp8_in_blocks([1, 128]), scales: &ones }, 1 << 17),
            (Encoding::Quantized { format: Format::Mxfp4, scales: &ones }, 1 << 18),
            (Encoding::Quantized { format: Format::Nvfp4, scales: &ones }, 1 << 18),
            (Encoding::Quantized { format: Format::Int4Group64, scales: &ones }, 1 << 18),
        ] {
            self.record("decode", Match::Exact, &backend.decode(&[Stored { encoding, rows: 0..1, columns, bytes }])?)?;
        }
        Ok(())
    }

    pub(super) fn rounding(&mut self) -> Result<()> {
        let backend = self.backend;
        let columns = 32 * self.size;
        let wide = self.noise(3, self.tokens, columns + 3)?;
        // At full size, every finite BF16 value up to 2^126, with its ties and subnormals.
        let step = if self.size > 2 { 1 } else { 254 };
        let every_third_negative = |bits: u32| {
            let sign = u32::from(bits % 3 == 2);
            f32::from_bits(bits << 16 | sign << 31)
        };
        let ladder = (0..0x7F00_u32).step_by(step).map(every_third_negative);
        let ladder = backend.upload(ladder.collect(), 128)?;
        for rounding in [
            Rounding { format: Format::Mxfp4, rule: ScaleRule::PowerOfTwo },
            Rounding::NVFP4,
            Rounding { rule: ScaleRule::Static, ..Rounding::NVFP4 },
            Rounding::fp8_in_groups(48, ScaleRule::PowerOfTwo),
            Rounding { format: Format::Fp8Channel, rule: ScaleRule::Float },
        ] {
            for input in [wide.view().columns(1, columns), ladder.view()] {
                self.record("round", Match::Exact, &backend.round(input, rounding)?)?;
            }
        }
        Ok(())
    }

    pub(super) fn pointwise(&mut self) -> Result<()> {
        let backend = self.backend;
        let size = 14 * self.size;
        let wide = self.noise(5, self.tokens, 4 * size + 1)?;
        let weights = self.noise(6, 2, size)?;
        let left = wide.view().columns(1, 2 * size);
        let right = wide.view().columns(1 + 2 * size, 2 * size);
        // The second round turns on the option of each operation: a bias, interleaving and a cap.
        for with_options in [false, true] {
            let bias = with_options.then(|| weights.view().rows(1..2));
            let norm = Normalization { weight: weights.view().rows(0..1), offset: 1.0, epsilon: 1e-5, bias };
            self.record_near("normalize", backend.normalize(left, &norm)?)?;
            let mut heads = backend.splice(&[left])?;
            let frequencies = [1.0, 0.31, 0.02, 1e-4, 0.0];
            let rotation = Rotation {
                head_size: size,
                start: 3,
                frequencies: &frequencies,
                magnitude: 1.1,
                interleaved: with_options,
            };
            backend.rotate(&mut heads, self.sequences, &rotation)?;
            self.record_near("rotate", heads)?;
            let mut scaled = backend.splice(&[right])?;
            backend.scale(&mut scaled, 3.0, with_options.then_some(2.0))?;
            self.record_near("scale", scaled)?;
        }
        for (kind, gates) in [
            (Gate::Silu, left),
            (Gate::GeluTanh, left),
            (Gate::Sigmoid, left.columns(2, 1)),
            (Gate::Relu, left),
            (Gate::ClampedSilu(0.9), left),
        ] {
            self.record_near("gate", backend.gate(kind, gates, right)?)?;
        }
        self.record_near("clamped_gate", backend.clamped_gate(left, 1.702, 0.9)?)
    }

    pub(super) fn hyper_connections(&mut self) -> Result<()> {
        let streams = 3;
        let wide = self.noise(17, self.tokens, 1 + streams * (7 * self.size + streams))?;
        let vectors = self.noise(18, 2, (2 + streams) * streams)?;
        // The second only reads.
        for [logits, kinds] in [[vectors.columns, 3], [streams, 1]] {
            let hyper = HyperOperands {
                streams,
                scales: vectors.view().rows(0..1).columns(0, kinds),
                base: vectors.view().rows(1..2).columns(0, logits),
                epsilon: 0.01,
                iterations: 4,
            };
            self.record_near("hyper_weights", self.backend.hyper_weights(wide.view().columns(1, logits), &hyper)?)?;
        }
        let values = wide.view().columns(1, streams * 7 * self.size);
        self.record_near("mix_streams", self.backend.mix_streams(values, streams, wide.view().columns(2, 2 * streams))?)
    }

    pub(super) fn routing_and_logits(&mut self) -> Result<()> {
        let backend = self.backend;
        let count = 12 * self.size;
        // Quarters, so that there are ties and no near ones.
        let quarters = noise(15, self.tokens * 2 * count).into_iter().map(|value| (4.0 * value).round() / 4.0 + 0.0);
        let logits = backend.upload(quarters.collect(), 2 * count)?;
        let source = logits.view().columns(0, count);
        let candidate = logits.view().columns(count, count);
        let bias = self.noise(16, 1, count)?;
        let listed = (0..self.tokens).flat_map(|token| [token % 5, 5, 5 + token % 7]).map(|expert| expert as f32);
        let listed = backend.upload(listed.collect(), 3)?;
        let scores = [Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus];
        for (score, renormalize) in scores.into_iter().flat_map(|score| [(score, false), (score, true)]) {
            let router = RouterOperands {
                chosen: 3,
                score,
                listed: (score == Score::SqrtSoftplus && renormalize).then(|| listed.view()),
                bias: (score != Score::Softmax).then(|| bias.view()),
                groups: if score == Score::Sigmoid { [4, 2] } else { [1, 1] },
                renormalize,
                scale: 2.5,
            };
            let routes = Routes::download(backend, backend.route(source, &router)?.view())?;
            self.record_values(
                "route: experts",
                Match::Exact,
                routes.experts.iter().map(|&expert| expert as f32).collect(),
            );
            self.record_values("route: weights", Match::Near, routes.weights);
        }
        // Some tokens have no target, and some have one outside the tile.
        let targets = Vec::from_iter((0..self.tokens).map(|token| (token % 5 != 4).then_some(token * 7 % (count + 3))));
        let sums = backend.compare_logits([source, candidate], &targets)?;
        let choices =
            sums.iter().flat_map(|token| [token.peak, token.best.map(|column| column as f32), token.target]).flatten();
        self.record_values("compare_logits: peaks", Match::Exact, choices.collect());
        self.record_values(
            "compare_logits: KL",
            Match::Near,
            sums.iter().map(|token| token.divergence() as f32).collect(),
        );
        self.record_values("distances", Match::Near, backend.distances(source, candidate)?);
        Ok(())
    }
}
