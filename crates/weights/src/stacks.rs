//! Cuts a stack of experts into a matrix for each.

use narrowcast_arch::{ExpertStorage, Experts, Family};

use crate::pairing::Paired;
use crate::weight::SideTensor;

const MAX_EXPERTS: usize = 1 << 16;

/// Appends a tensor that has its published name, or each matrix of it if it is a stack of experts.
pub(crate) fn unstack(
    family: &Family,
    experts: Option<&Experts>,
    stack: Paired,
    out: &mut Vec<Paired>,
) -> Result<(), &'static str> {
    let (block, leaf) = stack.name.rsplit_once(".experts.").unwrap_or_default();
    let parts: Vec<&str> = match (experts, leaf) {
        (Some(experts), "gate_up_proj") => {
            experts.mlp.input_projections().iter().map(|(input, _)| input.name).collect()
        }
        (Some(experts), "down_proj") => vec![experts.mlp.down().name],
        _ => {
            out.push(stack);
            return Ok(());
        }
    };
    let &[count @ 1..=MAX_EXPERTS, first @ 1..=usize::MAX, second @ 1..=usize::MAX] = &stack.shape[..] else {
        return Err("is not a stack of matrices, one for each expert. Restore the original");
    };
    let transposed = family.expert_storage == ExpertStorage::StackedAndTransposed && stack.format.is_none();
    let [stacked_rows, columns] = if transposed { [second, first] } else { [first, second] };
    let rows = stacked_rows / parts.len();
    let group_height = stack.format.map_or(1, |format| format.group_shape(columns)[0]);
    if stacked_rows % parts.len() != 0 || (parts.len() > 1 && !rows.is_multiple_of(group_height)) {
        return Err("cannot be cut into gate and up between whole rows of scales. Start from the unquantized model");
    }

    let matrices = count * parts.len();
    for matrix in 0..matrices {
        let share = |tensor: &SideTensor| SideTensor { span: tensor.span.share(matrix, matrices), ..*tensor };
        out.push(Paired {
            name: format!("{block}.experts.{}.{}.weight", matrix / parts.len(), parts[matrix % parts.len()]),
            shape: vec![rows, columns],
            source: stack.source,
            data: stack.data.share(matrix, matrices),
            transposed,
            format: stack.format,
            side_tensors: stack.side_tensors.iter().map(share).collect(),
        });
    }
    Ok(())
}
