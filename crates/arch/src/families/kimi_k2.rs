//! Kimi K2: DeepSeek-V3 under another name, with a tokenizer of its own.

use super::deepseek_v3;
use crate::family::{Family, TiktokenRules};

pub(super) const FAMILY: Family = Family { model_type: "kimi_k2", needs_remote_code: true, ..deepseek_v3::FAMILY };

/// The rules of Kimi's tokenizer, which is the one that is published as `tiktoken.model`.
pub const TIKTOKEN: TiktokenRules = TiktokenRules {
    class: "TikTokenTokenizer",
    split_pattern,
    chunk_chars: 400_000,
    longest_run: 25_000,
    special_ids: 256,
};

fn split_pattern() -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let alternatives = [
        r"[\p{Han}]+",
        &format!("{lead}{upper}*{lower}+{contraction}"),
        &format!("{lead}{upper}+{lower}*{contraction}"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ];
    alternatives.join("|")
}
