//! Cuts a stack of experts into a matrix for each.

use narrowcast_arch::{ExpertStorage, Experts, Family};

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

/// Appends a tensor that has its published name, or each matrix of it if it is a stack of experts.
pub(crate) fn unstack(
    family: &Family,
    experts: Option<&Experts>,
    stack: Paired,
    out: &mut Vec<Paired>,
) -> Result<(), &'static str> {
    let Some((block, parts)) = experts.and_then(|experts| parts_of_stack(experts, &stack.name)) else {
        out.push(stack);
        return Ok(());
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
            name: expert_name(block, matrix / parts.len(), parts[matrix % parts.len()]),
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
