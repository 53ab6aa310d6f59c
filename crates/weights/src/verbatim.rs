//! For repacking, which changes only how routed experts are stored.

use std::collections::HashMap;

use narrowcast_arch::{Role, TensorSpec};

use crate::{Model, Weight};

impl Model<'_> {
    /// Makes every other stored tensor, scales and dropped ones included, a weight of its own, to be copied as it is.
    pub fn unpair_all_but_experts(&mut self) {
        let stored = &self.checkpoint.tensors;
        let by_place: HashMap<_, _> = stored
            .iter()
            .enumerate()
            .map(|(index, tensor)| ((tensor.span.shard, tensor.span.offset, tensor.span.len), index))
            .collect();
        let verbatim = |source: usize, like: &TensorSpec| {
            let tensor = &stored[source];
            let name = self.as_saved.published_name(self.family, &tensor.name);
            let spec = TensorSpec { name, shape: tensor.shape.clone(), ..like.clone() };
            Weight::unquantized(spec, source, tensor.dtype, tensor.span)
        };
        let mut weights = Vec::new();
        for weight in std::mem::take(&mut self.weights) {
            if !weight.is_quantized() || weight.spec.role.is_routed() {
                weights.push(weight);
                continue;
            }
            weights.push(verbatim(weight.source, &weight.spec));
            for span in weight.side_tensors.iter().map(|tensor| tensor.span) {
                weights.push(verbatim(by_place[&(span.shard, span.offset, span.len)], &weight.spec));
            }
        }
        let stray = TensorSpec::new(String::new(), Role::Other, &[]);
        let dropped = self
            .dropped
            .drain(..)
            .filter_map(|dropped| stored.binary_search_by(|tensor| tensor.name.cmp(&dropped.name)).ok());
        weights.extend(dropped.map(|source| verbatim(source, &stray)));
        self.weights = weights;
    }
}
