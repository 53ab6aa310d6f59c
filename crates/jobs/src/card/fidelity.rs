//! The section that a verification fills in.

use narrowcast_writer::Verification;

use super::markdown::{KL_DECIMALS, PERPLEXITY_DECIMALS, figure, text};

const HEADING: &str = "## Fidelity\n";

pub(super) fn unmeasured() -> String {
    format!("{HEADING}\nNot measured. `narrowcast verify` compares its logits with the source's.")
}

/// Our part of a card, with this section replaced.
pub(crate) fn with_fidelity(card: &str, verification: &Verification) -> String {
    let (before, rest) = card.split_once(&format!("\n{HEADING}")).unwrap_or((card, ""));
    let after = rest.find("\n## ").map_or("", |next| &rest[next..]);
    format!("{before}\n{HEADING}\n{}\n\n{}{after}", verdict(verification), figures(verification))
}

fn verdict(verification: &Verification) -> String {
    if verification.passed {
        let loss = verification.loss.as_ref().map(|loss| format!(" {}", text(loss))).unwrap_or_default();
        let source = verification.source.as_deref().map_or("its source".into(), text);
        let subject = match verification.measured_sha256 {
            Some(_) => "The checkpoint that it was repacked from, which has the same values,",
            None => "It",
        };
        return format!("{subject} passed verification against {source}.{loss}");
    }
    let failures: String = verification.failures.iter().map(|failure| format!("\n> - {}", text(failure))).collect();
    format!("> **This checkpoint FAILED verification. Do not release it.**\n>{failures}")
}

fn figures(verification: &Verification) -> String {
    let Verification { max_kl, tokens, .. } = verification;
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let mean_kl = figure(verification.mean_kl, KL_DECIMALS);
    let standard_error = figure(verification.kl_standard_error, KL_DECIMALS);
    let top1 = percent(verification.top1);
    let min_top1 = if verification.min_top1 > 0.0 { percent(verification.min_top1) } else { "none".into() };
    let perplexity = figure(verification.perplexity, PERPLEXITY_DECIMALS);
    let source_perplexity = figure(verification.source_perplexity, PERPLEXITY_DECIMALS);
    let baseline = verification
        .baseline_kl
        .map(|kl| format!("| plain rounding's mean KL | {} | |\n", figure(Some(kl), KL_DECIMALS)));
    let update = verification
        .update_kept
        .map(|share| format!("| share of the fine-tune that is kept | {} | |\n", percent(share)));
    let further_rows: String = baseline.into_iter().chain(update).collect();
    let text_name = text(&verification.text);
    let rounding = if verification.activations { "rounded as an engine rounds them" } else { "unrounded" };
    let judge = verification.program.as_ref().map(|program| format!(" by {}", text(program))).unwrap_or_default();
    format!(
        "| figure | value | limit |\n|---|--:|--:|\n\
         | mean KL divergence, in nats | {mean_kl} ± {standard_error} | {max_kl} |\n\
         {further_rows}| top-1 agreement | {top1} | {min_top1} |\n\
         | perplexity | {perplexity} | |\n\
         | the source's perplexity | {source_perplexity} | |\n\n\
         Computed{judge} in f32 on {tokens} tokens of {text_name}, with activations {rounding}.\n"
    )
}
