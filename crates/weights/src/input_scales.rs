//! The static scales of NVFP4 inputs that a checkpoint has.

use narrowcast_checkpoint::{Tensor, element_of};

use crate::conventions::compressed_tensors::INPUT_DIVISOR;
use crate::{Error, Model, Weight};

/// ModelOpt's name for the reciprocal.
const INPUT_SCALE: &str = ".input_scale";

/// The module whose input a tensor scales, if it is a static scale of inputs.
pub fn scaled_module(tensor: &str) -> Option<&str> {
    tensor.strip_suffix(INPUT_SCALE).or(tensor.strip_suffix(INPUT_DIVISOR))
}

impl Model<'_> {
    /// What multiplies the inputs of an NVFP4 matrix before they are rounded, if the checkpoint says.
    pub fn input_divisor(&self, weight: &Weight) -> Result<Option<f32>, Error> {
        let Some((module, _)) = self.source_name(weight).rsplit_once('.') else { return Ok(None) };
        let find = |ending: &str| self.checkpoint.find(&format!("{module}{ending}"));
        match (find(INPUT_DIVISOR), find(INPUT_SCALE)) {
            (Some(divisor), _) => self.positive_number(divisor).map(Some),
            (None, Some(scale)) => Ok(Some(self.positive_number(scale)?.recip())),
            (None, None) => Ok(None),
        }
    }

    fn positive_number(&self, tensor: &Tensor) -> Result<f32, Error> {
        let bytes = self.checkpoint.map(tensor.span)?;
        let value = element_of(tensor.dtype)
            .filter(|element| element.size() == bytes.len())
            .map(|element| element.read(&bytes));
        value.filter(|value| value.is_normal() && *value > 0.0).ok_or_else(|| {
            Error::tensor(&self.checkpoint, tensor, "is not one positive number. Calibrate the checkpoint again")
        })
    }
}
