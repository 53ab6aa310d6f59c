//! The section that a verification fills in.

use narrowcast_writer::Verification;

use crate::card::markdown::{figure, text};

const HEADING: &str = "## Fidelity\n";

pub(crate) fn unmeasured() -> String {
    format!("{HEADING}\nNot measured. `narrowcast verify` compares its logits with the source's.")
}

/// The card with this section replaced.
pub fn with_fidelity(card: &str, found: &Verification) -> String {
    let (before, rest) = card.split_once(&format!("\n{HEADING}")).unwrap_or((card, ""));
    let after = rest.find("\n## ").map_or("", |next| &rest[next..]);
    let verdict = match found.passed {
        true => "It passed verification against its source.".to_owned(),
        false => {
            let failures = String::from_iter(found.failures.iter().map(|failure| format!("\n> - {}", text(failure))));
            format!("> **This checkpoint FAILED verification. Do not release it.**\n>{failures}")
        }
    };
    format!(
        "{before}\n{HEADING}\n{verdict}\n\n\
         | figure | value | limit |\n|---|--:|--:|\n\
         | mean KL divergence, in nats | {} ± {} | {} |\n\
         | top-1 agreement | {:.2}% | {} |\n\
         | perplexity | {} | |\n\
         | the source's perplexity | {} | |\n\n\
         Computed in f32 on {} tokens of {}, with activations {}.\n{after}",
        figure(found.mean_kl, 5),
        figure(found.kl_standard_error, 5),
        found.max_kl,
        100.0 * found.top1,
        if found.min_top1 > 0.0 { format!("{:.2}%", 100.0 * found.min_top1) } else { "none".into() },
        figure(found.perplexity, 3),
        figure(found.source_perplexity, 3),
        found.tokens,
        text(&found.text),
        if found.activations { "rounded as an engine rounds them" } else { "unrounded" },
    )
}
