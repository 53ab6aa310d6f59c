//! Finds a model's tensors by what they are for, and remembers which were asked for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use narrowcast_arch::{Parameter, Role, Site};
use narrowcast_weights::{Model, Weight};

pub(crate) struct Tensors<'a> {
    weights: &'a [Weight],
    places: HashMap<(Site, Role, Parameter), usize>,
    used: Vec<AtomicBool>,
}

impl<'a> Tensors<'a> {
    pub fn new(model: &'a Model) -> Self {
        let weights = model.weights.as_slice();
        let keys = weights.iter().map(|Weight { spec, .. }| (spec.site, spec.role, spec.parameter));
        Self { weights, places: keys.zip(0..).collect(), used: weights.iter().map(|_| AtomicBool::default()).collect() }
    }

    pub fn find(&self, site: Site, role: Role, part: Parameter) -> Option<&'a Weight> {
        let place = *self.places.get(&(site, role, part))?;
        self.used[place].store(true, Ordering::Relaxed);
        Some(&self.weights[place])
    }

    /// A tensor that the architecture calls for, and that the model was therefore opened with.
    pub fn get(&self, site: Site, role: Role, part: Parameter) -> &'a Weight {
        self.find(site, role, part).expect("the inventory and the decoder agree")
    }

    /// The embedding or the head.
    pub fn outside(&self, role: Role) -> &'a Weight {
        self.get(Site::default(), role, Parameter::Weight)
    }

    pub fn unused(&self) -> impl Iterator<Item = &'a Weight> {
        self.weights.iter().zip(&self.used).filter(|(_, used)| !used.load(Ordering::Relaxed)).map(|(weight, _)| weight)
    }
}
