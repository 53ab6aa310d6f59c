//! The candidate, with as much noise again as rounding to its formats adds. How far that moves its predictions tells
//! how far a sound conversion is from a source whose weights are not at hand.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use narrowcast_codec::{Codec, Kernels};
use narrowcast_weights::{Band, Error, Model, Overrides, Weight};

use crate::tensors::Tolerance;

/// Knuth's generator for 64 bits.
const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
const INCREMENT: u64 = 1_442_695_040_888_963_407;

pub(crate) struct SimulatedRounding<'a> {
    pub candidate: &'a Model<'a>,
    pub kernels: Kernels,
}

impl Overrides for SimulatedRounding<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        let Some(format) = weight.format else { return Ok(None) };
        // So many neighbours share the size of their error.
        let group_width = match format.codec() {
            Codec::Fp8 => 1,
            Codec::Mxfp4 | Codec::Nvfp4 | Codec::Int4 => format.group_shape(weight.matrix()[1])[1],
        };
        let error = Tolerance::of(weight).usual_error as f32;
        let [_, columns] = weight.matrix();
        let mut values = self.candidate.unchecked_band(weight, rows.clone())?.values(self.kernels);
        for (row, row_values) in rows.clone().zip(values.chunks_mut(columns)) {
            let mut hasher = DefaultHasher::new();
            (&weight.spec.name, row).hash(&mut hasher);
            let mut state = hasher.finish();
            for group in row_values.chunks_mut(group_width) {
                let mean_square = group.iter().map(|value| value * value).sum::<f32>() / group.len() as f32;
                let noise = error * mean_square.sqrt();
                for value in group {
                    state = state.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
                    *value += if state.leading_zeros() == 0 { noise } else { -noise };
                }
            }
        }
        Ok(Some(Band::of_values(weight, rows, values)))
    }
}
