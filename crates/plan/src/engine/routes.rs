//! Which spellings each engine reads, for each family.

use narrowcast_arch::{Family, Role};
use narrowcast_codec::{FP8_BLOCK, Format};

use super::Status::{Caveat, Loads, Misreads, Refused, Unverified};
use super::{Case, Engine, Finding, Parallel};
use crate::Spelling;

const NO_FUSION: &str = "--disable-shared-experts-fusion";

impl Case<'_> {
    pub(super) fn route_findings(self, parallel: Parallel) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.spelling_finding());
        if self.profile.architecture.is_none() {
            findings.push(Finding::new(Unverified, "its loader for this architecture has not been checked"));
        }
        if self.engine == Engine::Sglang {
            findings.extend(self.shared_expert_finding(parallel));
            findings.extend(self.draft_finding());
        }
        findings
    }

    fn spelling_finding(self) -> Option<Finding> {
        let profile = self.profile;
        match (self.spelling, self.engine) {
            (Spelling::Plain, _) => None,
            (Spelling::GptOss, _) if profile.routed().all(|linear| linear.format.is_some()) => None,
            (Spelling::GptOss, Engine::Transformers) => {
                Some(Finding::new(Unverified, "only some layers' experts are quantized"))
            }
            (Spelling::GptOss, _) => {
                Some(Finding::new(Refused, "it takes gpt-oss's experts as MXFP4 in every layer or in none"))
            }
            _ if profile.family() == Some(Family::GptOss) => {
                Some(Finding::new(Refused, "it takes gpt-oss only with MXFP4 experts"))
            }
            (Spelling::SglangMxfp4Experts, Engine::Vllm | Engine::Transformers) => {
                Some(Finding::new(Refused, "the MXFP4 experts are in a spelling that only SGLang reads"))
            }
            (_, Engine::Vllm) => None,
            (_, Engine::Sglang) => self.sglang_finding(),
            (_, Engine::Transformers) => self.transformers_finding(),
        }
    }

    fn sglang_finding(self) -> Option<Finding> {
        let packed_experts = self.spelling == Spelling::CompressedTensors && self.profile.experts_use(Format::Mxfp4);
        match self.profile.family() {
            Some(Family::Llama) if self.spelling == Spelling::Fp8 => {
                Some(Finding::new(Misreads, "its Llama loader drops every block scale of the native FP8 spelling"))
            }
            Some(Family::Qwen3Next)
                if self.profile.architecture.and_then(|known| known.delta_net.as_ref()?.interval()).is_none() =>
            {
                Some(Finding::new(Refused, "it ignores layer_types, and these follow no full_attention_interval"))
            }
            Some(Family::Qwen3Moe) if packed_experts => Some(Finding::new(
                Misreads,
                "its Qwen3-MoE loader skips compressed-tensors MXFP4 experts and serves zeros",
            )),
            Some(Family::Qwen3Next | Family::Mixtral) if packed_experts => {
                Some(Finding::new(Refused, "its loader for this family cannot find compressed-tensors MXFP4 experts"))
            }
            _ => None,
        }
    }

    fn transformers_finding(self) -> Option<Finding> {
        let profile = self.profile;
        let mut expert_formats: Vec<_> =
            profile.routed().filter(|linear| !linear.site.draft).map(|linear| linear.format).collect();
        expert_formats.dedup();
        let quantized_experts = expert_formats.iter().any(Option::is_some);
        match self.spelling {
            _ if profile.family() == Some(Family::GraniteMoe) && quantized_experts => {
                Some(Finding::new(Misreads, "it leaves GraniteMoE's quantized experts randomly initialised"))
            }
            Spelling::CompressedTensors if expert_formats.len() > 1 => Some(Finding::new(
                Misreads,
                "it applies one scheme to the experts of every layer, and leaves the others randomly initialised",
            )),
            Spelling::CompressedTensors if expert_formats.contains(&Some(Format::Fp8Block)) => {
                Some(Finding::new(Refused, "it cannot expand the block scales of compressed-tensors experts"))
            }
            Spelling::Fp8 => self.partial_block_finding(),
            _ => None,
        }
    }

    /// Below SM89, transformers decodes native FP8 and takes a block's size to be the matrix's over its scales'.
    fn partial_block_finding(self) -> Option<Finding> {
        let blocks =
            self.profile.linears.iter().filter(|linear| linear.format == Some(Format::Fp8Block) && !linear.site.draft);
        let with_side =
            |is_such: fn(usize) -> bool| blocks.clone().find(|linear| is_such(linear.rows) || is_such(linear.columns));
        // It raises where that division leaves a remainder.
        if let Some(linear) = with_side(|side| !side.is_multiple_of(side.div_ceil(FP8_BLOCK))) {
            let reason = format!(
                "only on a GPU of SM89 or later: elsewhere it stops at the partial blocks of {}",
                linear.module
            );
            return Some(Finding::new(Caveat, reason));
        }
        with_side(|side| side > FP8_BLOCK && !side.is_multiple_of(FP8_BLOCK)).map(|linear| {
            let reason = format!(
                "without a GPU of SM89 or later, it shifts the scales of the partial blocks of {}",
                linear.module
            );
            Finding::new(Misreads, reason)
        })
    }

    /// Whether SGLang would load the shared expert as one more routed expert, unless told not to.
    fn sglang_fuses_shared_expert(self, parallel: Parallel) -> bool {
        let Some((family, Some(experts))) = self.profile.architecture.map(|known| (known.family, &known.experts))
        else {
            return false;
        };
        let eligible = family == Family::Qwen3Next || (family.is_deepseek() && experts.count == 256);
        self.engine == Engine::Sglang && eligible && parallel.ep == 1 && experts.shared_width == Some(experts.width)
    }

    pub(super) fn shared_expert_is_routed(self, parallel: Parallel) -> bool {
        self.sglang_fuses_shared_expert(parallel) && self.shared_expert_mismatches().next().is_none()
    }

    /// The formats of a shared expert and of its layer's routed experts, wherever the two differ.
    fn shared_expert_mismatches(&self) -> impl Iterator<Item = [Option<Format>; 2]> {
        let shared = self.profile.linears.iter().filter(|linear| linear.role.is_shared());
        let pairs = shared
            .filter_map(|linear| Some([linear.format, self.profile.find(linear.site.layer, Role::ExpertDown)?.format]));
        pairs.filter(|[shared, routed]| shared != routed)
    }

    fn shared_expert_finding(self, parallel: Parallel) -> Option<Finding> {
        let mismatches: Vec<_> = self.shared_expert_mismatches().collect();
        let (status, otherwise) = match self.spelling {
            _ if mismatches.is_empty() || !self.sglang_fuses_shared_expert(parallel) => return None,
            // Here SGLang sees from the ignore list that it must not fuse.
            Spelling::CompressedTensors if mismatches.iter().any(|pair| pair.contains(&None)) => return None,
            Spelling::SglangMxfp4Experts if mismatches.iter().all(|pair| !pair.contains(&None)) => {
                (Loads, "it rounds the FP8 shared expert again, to MXFP4")
            }
            _ => {
                (Caveat, "it takes the shared expert to be in the routed experts' format, and fails or answers wrongly")
            }
        };
        let reason = format!("start it with {NO_FUSION}, or {otherwise}");
        Some(Finding { flag: Some(NO_FUSION), ..Finding::new(status, reason) })
    }

    /// SGLang builds Qwen3-Next's draft layer under the name of layer 0, and so with that layer's formats.
    fn draft_finding(self) -> Option<Finding> {
        let mut drafts = self.profile.linears.iter().filter(|linear| linear.site.draft);
        let differs = drafts
            .find(|draft| self.profile.find(Some(0), draft.role).is_some_and(|first| first.format != draft.format));
        differs.filter(|_| self.profile.family() == Some(Family::Qwen3Next)).map(|draft| {
            let reason =
                format!("not for speculative decoding: it would read {} in the format of layer 0", draft.module);
            Finding::new(Caveat, reason)
        })
    }
}
