//! Finds the tensors of single experts within the ranks' stacks.
//!
//! A rank holds a rectangle of each of its experts' matrices. Each rectangle becomes a tile of the ordinary tensor.

use std::collections::HashMap;

use narrowcast_codec::ScaleType;
use safetensors::Dtype;

use super::{Grouped, GroupedLayer, ScaleGrid, Stack};
use crate::assembly::RowDecoder;
use crate::tiled::{Fragment, Mismatch, TiledTensors};
use crate::{Span, Tensor, element_of, scale_type_of};

/// Adds the experts among `tensors`, which are those of one rank's file.
pub(super) fn add_rank(
    whole: &mut TiledTensors,
    descriptor: &Grouped,
    rank: usize,
    tensors: &[Tensor],
) -> Result<(), Mismatch> {
    let by_name = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    for layer in &descriptor.layers {
        let (stacks, experts) = descriptor.stacks(layer, rank);
        for stack in &stacks {
            let stored = StoredStack::find(layer, stack, experts, &by_name)?;
            add_stack(whole, &stored, descriptor.experts)?;
        }
    }
    Ok(())
}

fn add_stack(whole: &mut TiledTensors, stored: &StoredStack, experts_in_layer: usize) -> Result<(), Mismatch> {
    for slot in 0..stored.experts.len() {
        for matrix in 0..stored.stack.matrices.len() {
            whole.add(stored.weights_of(slot, matrix))?;
            if let Some(scales) = stored.scales_of(slot, matrix) {
                whole.add(scales)?;
            }
            if let Some(divisor) = stored.divisor_of(slot, matrix) {
                whole.add(divisor)?;
            }
            if let Some(bias) = stored.bias_of(slot, matrix, experts_in_layer) {
                whole.add(bias)?;
            }
        }
    }
    Ok(())
}

/// A stack's tensors in a rank's file. In its methods, `matrix` counts the matrices within a slot.
struct StoredStack<'a> {
    layer: &'a GroupedLayer,
    stack: &'a Stack,
    /// The expert in each slot.
    experts: &'a [usize],
    weights: &'a Tensor,
    scales: Option<&'a Tensor>,
    divisors: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
}

impl<'a> StoredStack<'a> {
    fn find(
        layer: &'a GroupedLayer,
        stack: &'a Stack,
        experts: &'a [usize],
        by_name: &HashMap<&str, &'a Tensor>,
    ) -> Result<Self, Mismatch> {
        let slots = experts.len();
        let (name, dtype, shape) = stack.values(slots);
        let weights = require(by_name, name, dtype, &shape)?;
        let scales = match stack.scales(slots) {
            Some((name, dtype, shape)) => Some(require(by_name, name, Some(dtype), &shape)?),
            None => None,
        };
        let divisors =
            stack.divisors(slots).map(|(name, shape)| require(by_name, name, Some(Dtype::F32), &shape)).transpose()?;
        let bias_name = format!("{}_bias", stack.name);
        let bias = if by_name.contains_key(bias_name.as_str()) {
            Some(require(by_name, bias_name, None, &[slots, stack.rows()])?)
        } else {
            None
        };
        Ok(Self { layer, stack, experts, weights, scales, divisors, bias })
    }

    fn weights_of(&self, slot: usize, matrix: usize) -> Fragment {
        let stack = self.stack;
        let [rows, columns] = &stack.cut;
        let [whole_rows, whole_columns] = stack.whole;
        // Words of codes are told from other integers by their name.
        let mark = if self.weights.dtype == Dtype::I32 { "_packed" } else { "" };
        Fragment {
            name: self.weight_name(slot, matrix) + mark,
            dtype: self.weights.dtype,
            shape: vec![whole_rows, stack.stored_columns(whole_columns)],
            rows: rows.clone(),
            columns: stack.stored_columns(columns.start)..stack.stored_columns(columns.end),
            span: self.span_of(self.weights, slot, matrix),
            decoder: None,
        }
    }

    fn scales_of(&self, slot: usize, matrix: usize) -> Option<Fragment> {
        let grid = self.stack.grid?;
        let scales = self.scales?;
        let dtype = self.layer.scale_dtype?;

        let [rows, columns] = &self.stack.cut;
        let [whole_rows, whole_columns] = self.stack.whole;
        let [group_height, group_width] = grid.format.group_shape(whole_columns);
        let mut fragment = Fragment {
            name: format!("{}_scale", self.weight_name(slot, matrix)),
            dtype,
            shape: grid.format.scale_shape(whole_rows, whole_columns).into(),
            rows: rows.start / group_height..rows.end.div_ceil(group_height),
            columns: columns.start / group_width..columns.end.div_ceil(group_width),
            span: self.span_of(scales, slot, matrix),
            decoder: None,
        };
        let needs_decoding = !grid.is_row_major() || scale_type_of(dtype) != scale_type_of(scales.dtype);
        if needs_decoding {
            // The grid addresses the scales of a whole slot.
            fragment.span = scales.span.share(slot, self.experts.len());
            let scale_type = scale_type_of(dtype).expect("the descriptor was checked");
            fragment.decoder = Some(scale_decoder(grid, matrix, fragment.columns.len(), scale_type));
        }
        Some(fragment)
    }

    fn divisor_of(&self, slot: usize, matrix: usize) -> Option<Fragment> {
        Some(Fragment {
            name: format!("{}_global_scale", self.weight_name(slot, matrix)),
            dtype: Dtype::F32,
            shape: vec![1, 1],
            rows: 0..1,
            columns: 0..1,
            span: self.span_of(self.divisors?, slot, matrix),
            decoder: None,
        })
    }

    /// The ordinary checkpoint keeps a projection's biases in one tensor, with a row for each expert.
    fn bias_of(&self, slot: usize, matrix: usize, experts_in_layer: usize) -> Option<Fragment> {
        let bias = self.bias?;
        let [rows, columns] = &self.stack.cut;
        // Of the ranks that slice an expert, the first has the down projection's bias.
        if columns.start != 0 {
            return None;
        }
        let [whole_rows, _] = self.stack.whole;
        let expert = self.experts[slot];
        Some(Fragment {
            name: format!("{}.{}_bias", self.layer.module, self.projection(matrix)),
            dtype: bias.dtype,
            shape: vec![experts_in_layer, whole_rows],
            rows: expert..expert + 1,
            columns: rows.clone(),
            span: self.span_of(bias, slot, matrix),
            decoder: None,
        })
    }

    fn projection(&self, matrix: usize) -> &str {
        &self.layer.matrices[self.stack.matrices.start + matrix]
    }

    fn weight_name(&self, slot: usize, matrix: usize) -> String {
        format!("{}.{}.{}.weight", self.layer.module, self.experts[slot], self.projection(matrix))
    }

    /// One matrix's share of a tensor that holds slot after slot, and matrix after matrix within a slot.
    fn span_of(&self, tensor: &Tensor, slot: usize, matrix: usize) -> Span {
        let matrices_per_slot = self.stack.matrices.len();
        tensor.span.share(slot * matrices_per_slot + matrix, self.experts.len() * matrices_per_slot)
    }
}

/// The tensor of this name and shape. Without a `dtype`, it may have any unquantized type.
fn require<'a>(
    by_name: &HashMap<&str, &'a Tensor>,
    name: String,
    dtype: Option<Dtype>,
    shape: &[usize],
) -> Result<&'a Tensor, Mismatch> {
    let has_type = |tensor: &Tensor| match dtype {
        Some(dtype) => tensor.dtype == dtype,
        None => element_of(tensor.dtype).is_some(),
    };
    match by_name.get(name.as_str()) {
        Some(tensor) if tensor.shape == shape && has_type(tensor) => Ok(tensor),
        _ => Err(Mismatch { tensor: name }),
    }
}

/// Reads a row of one matrix's scales from a slot's, and encodes it as `scale_type`.
fn scale_decoder(grid: ScaleGrid, matrix: usize, columns: usize, scale_type: ScaleType) -> RowDecoder {
    Box::new(move |stored, row| {
        let mut bytes = Vec::new();
        for column in 0..columns {
            let scale = grid.value(stored, matrix, row, column);
            // A scale that its original type cannot hold has been damaged, and NaN makes that show.
            let is_exact = scale_type.write(scale, &mut Vec::new());
            scale_type.write(if is_exact { scale } else { f32::NAN }, &mut bytes);
        }
        bytes
    })
}
