//! How the inputs of a candidate's matrices are rounded: as one engine rounds them on one GPU.

use narrowcast_decoder::RunnableModel;
use narrowcast_engines::memory::GpuModel;
use narrowcast_engines::{Cluster, Engine, Outline};
use narrowcast_weights::Convention;

use crate::Error;

/// The engine and the GPU that a model is run as, where the user names them.
#[derive(Clone, Copy, Default)]
pub(super) struct Serving<'a> {
    pub engine: Option<Engine>,
    pub gpu: Option<&'a str>,
}

impl Serving<'_> {
    pub fn cluster(self) -> Result<Cluster, Error> {
        Ok(Cluster {
            generation: GpuModel::chosen(self.gpu, None).map_err(Error::options)?.generation(),
            ..Cluster::ONE
        })
    }

    /// Has a model round its inputs so, and says what it then stands for. It refuses a GPU without the kernels.
    pub fn apply(self, runnable: &mut RunnableModel) -> Result<String, Error> {
        let cluster = self.cluster()?;
        let outline = Outline::stored(runnable.model);
        let is_only_for_sglang = outline.convention == Convention::NativeFp8WithMxfp4Experts;
        let engine = self.engine.unwrap_or(if is_only_for_sglang { Engine::Sglang } else { Engine::DEFAULT });
        let flags = outline.kernel_flags(engine, cluster).map_err(|reason| {
            Error::options(format!("{engine} would not run this: {reason}. Choose another --gpu or --engine"))
        })?;
        runnable.round_inputs_by(|_, weight| outline.input_rounding(engine, cluster, weight))?;

        let mut description = engine.to_string();
        if engine.is_server() {
            description += &format!(" on {}", cluster.generation.typical_gpu());
        }
        if !flags.is_empty() {
            description += &format!(", with {}", flags.join(" "));
        }
        Ok(description)
    }
}
