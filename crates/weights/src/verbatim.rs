//! For repacking, which changes only how routed experts are stored.

use std::collections::HashMap;

use narrowcast_arch::{Part, Role, Site, TensorSpec};

use crate::{Model, Weight, names};

impl Model<'_> {
    /// Makes every other stored tensor, scales and dropped ones included, a weight of its own, to be copied as it is.
    pub fn unpair_all_but_experts(&mut self) {
        let (family, stored) = (self.family(), &self.checkpoint.tensors);
        let by_place: HashMap<_, _> = stored
            .iter()
            .enumerate()
            .map(|(index, tensor)| ((tensor.span.shard, tensor.span.offset, tensor.span.len), index))
            .collect();
        let verbatim = |source: usize, like: &TensorSpec| {
            let tensor = &stored[source];
            let name = family.map_or(tensor.name.clone(), |family| names::canonical(family, &tensor.name));
            let spec = TensorSpec { name, shape: tensor.shape.clone(), ..like.clone() };
            Weight { spec, source, dtype: tensor.dtype, data: tensor.span, transposed: false, quantized: None }
        };
        let mut weights = Vec::new();
        for weight in std::mem::take(&mut self.weights) {
            match weight.quantized.filter(|_| !weight.spec.role.is_routed()) {
                Some(quantized) => {
                    let scales = by_place[&(quantized.scales.shard, quantized.scales.offset, quantized.scales.len)];
                    weights.extend([weight.source, scales].map(|source| verbatim(source, &weight.spec)));
                }
                None => weights.push(weight),
            }
        }
        let stray = TensorSpec {
            name: String::new(),
            role: Role::Other,
            part: Part::Weight,
            site: Site::default(),
            shape: Vec::new(),
            optional: false,
        };
        let dropped = self
            .dropped
            .drain(..)
            .filter_map(|dropped| stored.binary_search_by(|tensor| tensor.name.cmp(&dropped.name)).ok());
        weights.extend(dropped.map(|source| verbatim(source, &stray)));
        self.weights = weights;
    }
}
