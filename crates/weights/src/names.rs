//! Brings the layouts that transformers and the engines save back to the published one, with routed
//! experts one by one.

use narrowcast_arch::Family;

use crate::Quantized;
use crate::pairing::Paired;

const MAX_EXPERTS: usize = 1 << 16;

/// The published name of a tensor; for a stack of experts, transformers' name for it.
pub(crate) fn canonical(family: Family, name: &str) -> String {
    let renames: &[(&str, &str)] = match family {
        Family::Mixtral => &[
            (".mlp.", ".block_sparse_moe."),
            (".gate_proj.weight", ".w1.weight"),
            (".up_proj.weight", ".w3.weight"),
            (".down_proj.weight", ".w2.weight"),
        ],
        Family::GraniteMoe => &[
            (".input_linear.weight", ".experts.gate_up_proj"),
            (".output_linear.weight", ".experts.down_proj"),
            (".router.weight", ".router.layer.weight"),
        ],
        Family::Gemma3Multimodal => return gemma_multimodal(name),
        _ => &[],
    };
    renames.iter().fold(name.to_owned(), |name, (from, to)| name.replacen(from, to, 1))
}

fn gemma_multimodal(name: &str) -> String {
    let name = match name.strip_prefix("model.") {
        Some(inner) => inner.replacen("language_model.", "language_model.model.", 1),
        None if name.starts_with("lm_head.") => format!("language_model.{name}"),
        None => name.to_owned(),
    };
    match name.strip_prefix("vision_tower.") {
        Some(inner) if !inner.starts_with("vision_model.") => format!("vision_tower.vision_model.{inner}"),
        _ => name,
    }
}

/// Appends a tensor, or each matrix of it if it is a stack of experts.
pub(crate) fn unstack(family: Family, stack: Paired, out: &mut Vec<Paired>) -> Result<(), &'static str> {
    let (block, leaf) = stack.name.rsplit_once(".experts.").unwrap_or_default();
    let parts: &[&str] = match (family, leaf) {
        (Family::GptOss, "gate_up_proj") => &["gate_up_proj"],
        (Family::Mixtral, "gate_up_proj" | "w13") => &["w1", "w3"],
        (Family::Mixtral, "down_proj" | "w2") => &["w2"],
        (_, "gate_up_proj") => &["gate_proj", "up_proj"],
        (_, "down_proj") => &["down_proj"],
        _ => {
            out.push(stack);
            return Ok(());
        }
    };
    let &[experts @ 1..=MAX_EXPERTS, first @ 1..=usize::MAX, second @ 1..=usize::MAX] = &stack.shape[..] else {
        return Err("is not a stack of matrices, one for each expert. Restore the original");
    };
    let transposed = family == Family::GptOss && stack.quantized.is_none();
    let [stacked_rows, columns] = if transposed { [second, first] } else { [first, second] };
    let rows = stacked_rows / parts.len();
    let cuts_a_block = stack.quantized.is_some_and(|scales| parts.len() > 1 && !rows.is_multiple_of(scales.block[0]));
    if stacked_rows % parts.len() != 0 || cuts_a_block {
        return Err("cannot be cut into gate and up between whole rows of scales. Start from the unquantized model");
    }

    let matrices = experts * parts.len();
    for matrix in 0..matrices {
        let share = |len: usize| matrix * (len / matrices)..(matrix + 1) * (len / matrices);
        out.push(Paired {
            name: format!("{block}.experts.{}.{}.weight", matrix / parts.len(), parts[matrix % parts.len()]),
            shape: vec![rows, columns],
            source: stack.source,
            data: stack.data.slice(share(stack.data.len)),
            transposed,
            quantized: stack.quantized.map(|all| Quantized { scales: all.scales.slice(share(all.scales.len)), ..all }),
        });
    }
    Ok(())
}
