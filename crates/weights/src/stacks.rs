//! Cuts a stack of experts into a matrix for each.

use narrowcast_arch::{Architecture, ExpertStorage, Experts, Family};
use narrowcast_checkpoint::{Assembly, Checkpoint, Span, Tile};

use crate::pairing::Paired;
use crate::weight::SideTensor;

const MAX_EXPERTS: usize = 1 << 16;

/// The last parts of the stacks' published names.
pub(crate) const INPUT_STACK: &str = "gate_up_proj";
pub(crate) const DOWN_STACK: &str = "down_proj";

/// If a published name is that of a stack: its block, and the matrices that it has for each expert, in order.
pub(crate) fn parts_of_stack<'a>(experts: &Experts, name: &'a str) -> Option<(&'a str, Vec<&'static str>)> {
    let (block, leaf) = name.rsplit_once(".experts.")?;
    match leaf {
        INPUT_STACK => Some((block, experts.mlp.input_projections().iter().map(|(input, _)| input.name).collect())),
        DOWN_STACK => Some((block, vec![experts.mlp.down().name])),
        _ => None,
    }
}

/// The name of one expert's matrix.
pub(crate) fn expert_name(block: &str, expert: usize, part: &str) -> String {
    format!("{block}.experts.{expert}.{part}.weight")
}

/// How the stacks of one checkpoint are laid out.
pub(crate) struct StackLayout<'a> {
    experts: &'a Experts,
    storage: ExpertStorage,
    /// Whether their matrices are `[in, out]`.
    are_transposed: bool,
}

impl<'a> StackLayout<'a> {
    /// `None` for a dense model. The tensors have their published names.
    pub fn of(family: &Family, model: &'a Architecture, tensors: &[Paired]) -> Option<Self> {
        let experts = model.experts()?;
        let storage = family.expert_storage;
        // transformers turns these as it loads them, and saves them as it holds them. One of the two is never square.
        let is_upright = |stack: &Paired| {
            let Some((_, parts)) = parts_of_stack(experts, &stack.name) else { return false };
            let width = parts.len() * experts.mlp.width;
            let hidden = experts.hidden(model.hidden);
            let upright = if stack.name.ends_with(DOWN_STACK) { [hidden, width] } else { [width, hidden] };
            width != hidden && stack.shape.ends_with(&upright)
        };
        let are_transposed = match storage {
            ExpertStorage::OneByOne | ExpertStorage::StackedUnlessQuantized(_) => false,
            ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed } => {
                are_transposed && !tensors.iter().any(is_upright)
            }
            ExpertStorage::StackedAndTransposed => true,
        };
        Some(Self { experts, storage, are_transposed })
    }

    /// Appends a tensor that has its published name, or each matrix of it if it is a stack of experts.
    pub fn unstack(
        &self,
        checkpoint: &mut Checkpoint,
        stack: Paired,
        out: &mut Vec<Paired>,
    ) -> Result<(), &'static str> {
        let Some((block, parts)) = parts_of_stack(self.experts, &stack.name) else {
            out.push(stack);
            return Ok(());
        };
        let &[count @ 1..=MAX_EXPERTS, first @ 1..=usize::MAX, second @ 1..=usize::MAX] = &stack.shape[..] else {
            return Err("is not a stack of matrices, one for each expert. Restore the original");
        };
        let transposed = self.are_transposed && stack.format.is_none();
        if self.are_transposed && !transposed && self.storage != ExpertStorage::StackedAndTransposed {
            return Err(
                "is a quantized stack of [in, out] matrices, which cannot be read. Start from the unquantized model",
            );
        }
        let [stacked_rows, columns] = if transposed { [second, first] } else { [first, second] };
        let rows = stacked_rows / parts.len();
        let group_height = stack.format.map_or(1, |format| format.group_shape(columns)[0]);
        if stacked_rows % parts.len() != 0 || (parts.len() > 1 && !rows.is_multiple_of(group_height)) {
            return Err(
                "cannot be cut into gate and up between whole rows of scales. Start from the unquantized model",
            );
        }

        let matrices = count * parts.len();
        for matrix in 0..matrices {
            let expert = matrix / parts.len();
            let part = matrix % parts.len();
            let data = if transposed && parts.len() > 1 {
                share_of_each_row(checkpoint, stack.data.share(expert, count), columns, part, parts.len())
            } else {
                stack.data.share(matrix, matrices)
            };
            let share = |tensor: &SideTensor| SideTensor { span: tensor.span.share(matrix, matrices), ..*tensor };
            out.push(Paired {
                name: expert_name(block, expert, parts[part]),
                shape: vec![rows, columns],
                source: stack.source,
                data,
                transposed,
                format: stack.format,
                side_tensors: stack.side_tensors.iter().map(share).collect(),
            });
        }
        Ok(())
    }
}

/// One of the matrices that lie side by side in `whole`, as if it were stored by itself.
fn share_of_each_row(checkpoint: &mut Checkpoint, whole: Span, rows: usize, part: usize, parts: usize) -> Span {
    let stride = whole.len / rows;
    let row_bytes = stride / parts;
    let span = whole.slice(part * row_bytes..whole.len);
    let tile = Tile { span, rows: 0..rows, bytes: 0..row_bytes, stride, decoder: None, is_copy: false };
    checkpoint.assemble(rows, Assembly { row_bytes, tiles: vec![tile], constant: Vec::new() })
}
