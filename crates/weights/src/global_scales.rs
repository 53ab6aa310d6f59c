//! NVFP4's scale for the whole tensor, which the matrices that an engine fuses must share.

use std::collections::HashMap;

use narrowcast_codec::Format;

use crate::{Error, Model, Weight};

impl Model<'_> {
    /// Two stored matrices that engines fuse, and whose global scales differ. No engine makes up for that. It passes
    /// over files that it would have to download.
    pub fn unequal_global_scales(&self) -> Result<Option<[&Weight; 2]>, Error> {
        let checkpoint = &self.checkpoint;
        let is_local = |shard: usize| !checkpoint.store.is_remote(&checkpoint.shards[shard].file);
        let mut first_parts = HashMap::new();
        for weight in self.weights.iter().filter(|weight| weight.format == Some(Format::Nvfp4)) {
            let scale = weight.side_tensors.last().expect("NVFP4 has a global scale");
            if checkpoint.shards_of(scale.span).into_iter().all(is_local) {
                let bytes = checkpoint.map(scale.span)?.to_vec();
                let (first, first_bytes) =
                    first_parts.entry(self.tensor_scale_key(weight)).or_insert((weight, bytes.clone()));
                if *first_bytes != bytes {
                    return Ok(Some([first, weight]));
                }
            }
        }
        Ok(None)
    }
}
