//! Whether heads, widths and blocks divide as the serving engines need, on a number of ranks.

use narrowcast_arch::{Family, Role, Split};
use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP};

use super::Status::{Caveat, Misreads, Refused};
use super::{Case, Engine, Finding, Parallel};
use crate::Spelling;
use crate::profile::Linear;

/// Both engines pad the vocabulary to this before they divide it.
pub const VOCAB_PADDING: usize = 64;
/// The finest block that the engines repeat scales onto, for an expert whose slice cuts a block.
const FINEST_BLOCK: usize = 32;

impl Case<'_> {
    /// The first rule that is broken, or else the fallback that is needed.
    pub(super) fn shape_finding(self, parallel: Parallel) -> Option<Finding> {
        if self.engine == Engine::Transformers {
            return None;
        }
        if let Err(reason) = self.check_counts(parallel) {
            return Some(Finding::new(Refused, reason));
        }
        let mut fallback = None;
        for linear in self.profile.linears.iter().filter(|linear| !linear.site.draft) {
            match self.linear_finding(linear, parallel) {
                Some(finding) if finding.status == Refused => return Some(finding),
                Some(finding) if finding.status == Misreads => {
                    fallback = fallback.filter(|earlier: &Finding| earlier.status == Misreads).or(Some(finding))
                }
                finding => fallback = fallback.or(finding),
            }
        }
        fallback
    }

    fn check_counts(self, Parallel { tp: ranks, ep, dp }: Parallel) -> Result<(), String> {
        let tp = ranks / dp;
        let divides = |ways: usize, count: usize, what: &str| match count % ways {
            0 => Ok(()),
            _ => Err(format!("{count} {what} do not divide among {ways} ranks")),
        };
        let gpt_oss = self.profile.family() == Some(Family::GptOss);
        if let Some([heads, kv_heads]) = self.profile.heads {
            divides(tp, heads, "attention heads")?;
            // vLLM's gpt-oss is the one class that cannot copy a KV head to several ranks.
            if tp % kv_heads != 0 || (gpt_oss && self.engine == Engine::Vllm) {
                divides(tp, kv_heads, "KV heads")?;
            }
        }
        if let Some(known) = self.profile.architecture {
            divides(tp, known.vocab.next_multiple_of(VOCAB_PADDING), "rows of the padded vocabulary")?;
            if let Some([heads, width]) = known.vision_tower {
                divides(tp, heads, "heads of the vision tower")?;
                divides(tp, width, "rows of the vision tower's feed-forward")?;
            }
            if let Some(delta) = &known.delta_net {
                // The loaders accept fewer key heads than ranks, but the forward pass then has none to work on.
                divides(tp, delta.key_heads, "linear-attention key heads")?;
                divides(tp, delta.value_heads, "linear-attention value heads")?;
            }
        }
        match self.engine {
            _ if ep == 1 => Ok(()),
            _ if self.profile.experts == 0 => Err("the model has no experts to divide".to_owned()),
            Engine::Vllm if ep != ranks => {
                Err(format!("it spreads experts over all {ranks} ranks or over none, never {ep} ways"))
            }
            Engine::Vllm if ep <= self.profile.experts && !gpt_oss => Ok(()),
            Engine::Sglang if gpt_oss && self.spelling == Spelling::Plain => {
                Err("it cannot divide gpt-oss's unquantized experts among ranks".to_owned())
            }
            _ => divides(ep, self.profile.experts, "experts"),
        }
    }

    fn linear_finding(self, linear: &Linear, parallel: Parallel) -> Option<Finding> {
        let Linear { module, role, rows, columns, format, .. } = *linear;
        let blocks = format == Some(Format::Fp8Block);
        if blocks && columns % FP8_BLOCK != 0 {
            let reason =
                format!("{module} has {columns} columns, and FP8 block kernels need a multiple of {FP8_BLOCK}");
            return Some(Finding::new(Refused, reason));
        }
        let as_expert = role.is_routed() || (role.is_shared() && self.shared_expert_is_routed(parallel));
        let ranks = parallel.ways(self.engine, role, self.profile.experts > 0);
        let (side, unit, ways) = match (role.split()?, self.profile.heads) {
            (Split::Whole, _) => (rows, "rows", 1),
            (Split::Rows, _) if as_expert => return None,
            (Split::Columns, _) if as_expert => return self.expert_finding(linear, parallel.tp / parallel.ep),
            (Split::Rows, Some([_, kv_heads])) if matches!(role, Role::Key | Role::Value) => {
                (rows, "rows", ranks.min(kv_heads))
            }
            (Split::Rows, _) => (rows, "rows", ranks),
            (Split::Columns, _) => (columns, "columns", ranks),
        };
        if side % ways != 0 {
            return Some(Finding::new(
                Refused,
                format!("the {side} {unit} of {module} do not divide among {ways} ranks"),
            ));
        }

        let fused = self.precedes_a_fused_part(linear);
        let step = match format? {
            Format::Fp8Block if ways > 1 || fused => FP8_BLOCK,
            Format::Mxfp4 if role.split() == Some(Split::Columns) => MX_GROUP,
            _ => 1,
        };
        (side / ways % step != 0).then(|| {
            // vLLM's native path turns its own check off for a misaligned fused layer, and the scales overlap.
            let silent = fused && self.engine == Engine::Vllm && self.spelling != Spelling::CompressedTensors;
            let reason = format!("{module} puts {} {unit} on a rank, which is not whole blocks of {step}", side / ways);
            Finding::new(if silent { Misreads } else { Refused }, reason)
        })
    }

    fn precedes_a_fused_part(self, linear: &Linear) -> bool {
        let next = match linear.role {
            Role::Query => Role::Key,
            Role::Key => Role::Value,
            Role::QueryLatent => Role::KvLatent,
            Role::MlpGate => Role::MlpUp,
            Role::SharedGate => Role::SharedUp,
            _ => return false,
        };
        self.profile.find(linear.site.layer, next).is_some()
    }

    /// Judges an expert by its down projection, whose columns are the width that is sliced.
    fn expert_finding(self, down: &Linear, ways: usize) -> Option<Finding> {
        let width = down.columns;
        if !width.is_multiple_of(ways) {
            return Some(Finding::new(
                Refused,
                format!("an expert's width of {width} does not divide among {ways} ranks"),
            ));
        }
        let slice = width / ways;
        let step = match down.format? {
            // gpt-oss is dealt out in whole groups, with the last rank short.
            Format::Mxfp4 if self.spelling == Spelling::GptOss => 1,
            // SGLang holds these to the config's FP8 block size.
            Format::Mxfp4 if self.spelling == Spelling::SglangMxfp4Experts => FP8_BLOCK,
            Format::Mxfp4 => MX_GROUP,
            Format::Fp8Block => FP8_BLOCK,
            Format::Fp8Channel => 1,
        };
        if slice.is_multiple_of(step) {
            return None;
        }
        let cut = format!("an expert's width of {width} puts {slice} on a rank, which is not whole blocks of {step}");
        Some(if self.spelling == Spelling::Fp8 && slice.is_multiple_of(FINEST_BLOCK) {
            Finding::new(
                Caveat,
                format!("{cut}: it falls back to finer blocks and slower kernels, which expert parallelism avoids"),
            )
        } else {
            Finding::new(Refused, cut)
        })
    }
}
