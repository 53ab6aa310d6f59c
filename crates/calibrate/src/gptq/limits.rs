//! How far calibration may take a weight from its source. Each limit is a relative error in the Frobenius norm.

use narrowcast_codec::{Codec, Format};

pub(super) struct FormatLimits {
    /// How far error propagation may move a row before it is rounded. It must stay recognizably its source's, so that a
    /// verifier can tell it from a damaged one.
    pub furthest_target: f32,
    /// How far the rounded weight may be. It is at least 5% under the default limit of verification.
    pub furthest_result: f64,
}

/// One row may be off by this many times the limit of the whole. Verification allows 2.5 times its own.
pub(super) const ROW_ALLOWANCE: f64 = 2.0;

pub(super) fn of(format: Format) -> FormatLimits {
    match format.codec() {
        Codec::Fp8 => FormatLimits { furthest_target: 0.04, furthest_result: 0.07 },
        Codec::Mxfp4 | Codec::Int4 => FormatLimits { furthest_target: 0.15, furthest_result: 0.32 },
        Codec::Nvfp4 => FormatLimits { furthest_target: 0.15, furthest_result: 0.26 },
    }
}
