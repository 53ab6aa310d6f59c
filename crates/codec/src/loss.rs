//! What rounding cost, summed in an order that no instruction set or thread count changes.

use std::ops::AddAssign;

/// Element `i` of a row is summed into lane `i % LANES`.
pub(crate) const LANES: usize = 16;

/// The difference between a matrix and its rounded form.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// The sum of squared differences.
    pub error: f64,
    /// The sum of the squared original values.
    pub energy: f64,
    /// How many values the format could not hold exactly.
    pub changed: u64,
}

impl Loss {
    /// The Frobenius norm of the difference over that of the original.
    pub fn relative_error(&self) -> f64 {
        if self.energy > 0.0 { (self.error / self.energy).sqrt() } else { 0.0 }
    }

    #[inline(always)]
    pub(crate) fn from_lanes(error: [f32; LANES], energy: [f32; LANES], changed: u32) -> Self {
        Self { error: total(error).into(), energy: total(energy).into(), changed: changed.into() }
    }
}

impl AddAssign for Loss {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.energy += other.energy;
        self.changed += other.changed;
    }
}

#[inline(always)]
fn total(mut lanes: [f32; LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// Turns sums of squares in units of `scale` into absolute ones. The bounds, far beyond any trained
/// weight, keep a row's f32 sums finite and nonzero.
#[inline(always)]
pub(crate) fn squared_scale(scale: f32) -> f32 {
    const BOUND: f32 = (1u64 << 40) as f32;
    let bounded = f32::from_bits(scale.to_bits().clamp((1.0 / BOUND).to_bits(), BOUND.to_bits()));
    bounded * bounded
}

/// The scalar encoders' sums, in the lanes that the vector encoders use.
#[derive(Default)]
pub(crate) struct ScalarSums {
    error: [f32; LANES],
    energy: [f32; LANES],
    changed: u32,
}

impl ScalarSums {
    pub fn add(&mut self, index: usize, scaled: f32, rounded: f32) {
        let difference = scaled - rounded;
        self.error[index % LANES] += difference * difference;
        self.energy[index % LANES] += scaled * scaled;
        self.changed += u32::from(difference != 0.0);
    }

    pub fn add_group(&mut self, group: &Self, scale: f32) {
        for lane in 0..LANES {
            self.error[lane] += group.error[lane] * squared_scale(scale);
            self.energy[lane] += group.energy[lane] * squared_scale(scale);
        }
        self.changed += group.changed;
    }

    pub fn loss(self) -> Loss {
        Loss::from_lanes(self.error, self.energy, self.changed)
    }
}
