//! What sound conversions do to a trained tensor in each kind of format. `docs/benchmarks.md` has the measurements.

use narrowcast_codec::{Codec, Format};
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::Weight;

pub(crate) struct Tolerance {
    pub name: &'static str,
    /// The relative error that plain rounding leaves.
    pub usual_error: f64,
    /// How far the gain may be from plain rounding's. Other rules for the scales clip more values or fewer.
    pub gain: f64,
    /// How much more, as a share of the error that a calibration has added. Sound ones have shown up to 0.42. Codes
    /// that were cut short show about 1 in FP8, which sets its limit.
    pub gain_of_changes: f64,
    /// In a plainly rounded tensor, how much error a group may have beyond plain rounding's.
    pub plain_group: f64,
    /// In any other, how much of a group may be lost or added.
    pub calibrated_group: f64,
}

/// Its error is that of two roundings to BF16, as a merge or a rescaling takes.
const UNQUANTIZED: Tolerance = Tolerance {
    name: "unquantized",
    usual_error: 0.0033,
    gain: 0.002,
    gain_of_changes: 1.5,
    plain_group: 0.004,
    calibrated_group: 0.05,
};
const FP8: Tolerance = Tolerance {
    name: "fp8",
    usual_error: 0.0265,
    gain: 0.008,
    gain_of_changes: 0.65,
    plain_group: 0.1,
    calibrated_group: 0.9,
};
const MXFP4: Tolerance = Tolerance {
    name: "mxfp4",
    usual_error: 0.115,
    gain: 0.035,
    gain_of_changes: 1.5,
    plain_group: 0.4,
    calibrated_group: 5.0,
};
/// Scales that are no powers of two clip little, so other tools' gains are within 0.5% of the baseline's.
const NVFP4: Tolerance = Tolerance { name: "nvfp4", usual_error: 0.084, gain: 0.015, ..MXFP4 };
const INT4: Tolerance = Tolerance { name: "int4", usual_error: 0.103, ..NVFP4 };

impl Tolerance {
    pub fn of(weight: &Weight) -> &'static Self {
        match weight.format.map(Format::codec) {
            None => &UNQUANTIZED,
            Some(Codec::Fp8) => &FP8,
            Some(Codec::Mxfp4) => &MXFP4,
            Some(Codec::Nvfp4) => &NVFP4,
            Some(Codec::Int4) => &INT4,
        }
    }

    /// That of a candidate's coarsest format. A logits file does not say what made it, so it gets the coarsest of all.
    pub fn coarsest(candidate: Option<&RunnableModel>) -> &'static Self {
        let running_weights =
            candidate.iter().flat_map(|side| &side.model.weights).filter(|weight| !weight.spec.site.draft);
        running_weights
            .map(Self::of)
            .max_by(|left, right| left.usual_error.total_cmp(&right.usual_error))
            .unwrap_or(&MXFP4)
    }
}
