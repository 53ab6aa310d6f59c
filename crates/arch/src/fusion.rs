//! The matrices that engines hold as one parameter, and that must therefore have one format.

use crate::role::Role;

/// Some matrices of a layer that engines fuse.
#[derive(Debug, PartialEq, Eq)]
pub struct FusionGroup {
    /// Their roles, in the order that they are joined.
    pub roles: &'static [Role],
    /// The role that a layer has only if it has the whole group.
    pub marker: Role,
    /// The engines' names for the fused module, beside its parts. Routed experts have none.
    pub modules: &'static [&'static str],
}

impl FusionGroup {
    /// Query, key and value.
    pub const QKV: Self =
        Self { roles: &[Role::Query, Role::Key, Role::Value], marker: Role::Key, modules: &["qkv_proj"] };
    /// The two projections onto latent attention's latents.
    pub(crate) const LATENTS: Self = Self {
        roles: &[Role::QueryLatent, Role::KvLatent],
        marker: Role::QueryLatent,
        modules: &["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"],
    };
    /// The two that compressed attention starts with.
    pub(crate) const QUERY_LATENT_AND_KEY: Self = Self { modules: &["fused_wqa_wkv", "wqkv_a"], ..Self::LATENTS };
    pub(crate) const COMPRESSOR: Self = Self {
        roles: &[Role::CompressorValue, Role::CompressorGate],
        marker: Role::CompressorGate,
        modules: &["fused_wkv_wgate"],
    };
    pub(crate) const INDEXER_COMPRESSOR: Self =
        Self { roles: &[Role::IndexerValue, Role::IndexerGate], marker: Role::IndexerGate, ..Self::COMPRESSOR };
    /// A dense feed-forward's gate and up.
    pub const GATE_UP: Self =
        Self { roles: &[Role::MlpGate, Role::MlpUp], marker: Role::MlpGate, modules: &["gate_up_proj"] };
    pub(crate) const SHARED_GATE_UP: Self =
        Self { roles: &[Role::SharedGate, Role::SharedUp], marker: Role::SharedGate, modules: &["gate_up_proj"] };
    pub(crate) const DELTA_INPUTS: Self = Self {
        roles: &[Role::DeltaInput, Role::DeltaOutputGate],
        marker: Role::DeltaOutputGate,
        modules: &["in_proj_qkvz"],
    };
    pub(crate) const DELTA_GATES: Self = Self {
        roles: &[Role::DeltaGates, Role::DeltaDecayGate],
        marker: Role::DeltaDecayGate,
        modules: &["in_proj_ba"],
    };
    /// Every matrix of every routed expert.
    pub(crate) const EXPERTS: Self = Self {
        roles: &[Role::ExpertGate, Role::ExpertUp, Role::ExpertGateUp, Role::ExpertDown],
        marker: Role::ExpertDown,
        modules: &[],
    };

    /// What engines fuse in most families, and are taken to fuse in an unknown one.
    pub const USUAL: &[Self] = &[Self::QKV, Self::LATENTS, Self::GATE_UP, Self::SHARED_GATE_UP, Self::EXPERTS];

    /// The role that follows one in the fused matrix.
    pub fn role_after(&self, role: Role) -> Option<Role> {
        self.roles.iter().copied().skip_while(|&other| other != role).nth(1)
    }

    /// The engines' names for the fused module, given that of one of its parts.
    pub fn fused_names(&self, part: &str) -> impl Iterator<Item = String> {
        let parent = part.rsplit_once('.').map_or("", |(parent, _)| parent);
        self.modules.iter().map(move |module| format!("{parent}.{module}"))
    }
}
