//! The blocks that take each token alone.

use crate::role::Role;

/// A feed-forward network: dense, a shared expert, or the shape of each routed expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mlp {
    /// Its module within the layer. A routed expert's number follows that.
    pub module: &'static str,
    /// Its matrices.
    pub layout: MlpLayout,
    /// How many values the down projection reads.
    pub width: usize,
    /// Whether its matrices have biases.
    pub bias: bool,
    /// Whether its activation clamps the up projection.
    pub is_clamped: bool,
    /// The module whose sigmoid weighs a shared expert's output, if there is one.
    pub output_gate: Option<&'static str>,
}

/// The matrices of a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MlpLayout {
    /// `down(activation(gate(x)) * up(x))`.
    Gated {
        /// What the activation reads.
        gate: Projection,
        /// What it multiplies.
        up: Projection,
        /// The projection onto the stream.
        down: Projection,
    },
    /// The same, with the gate's rows and then those of the up projection in one matrix.
    Fused {
        /// That matrix.
        gate_up: Projection,
        /// The projection onto the stream.
        down: Projection,
    },
    /// `down(activation(up(x)))`.
    Ungated {
        /// What the activation reads.
        up: Projection,
        /// The projection onto the stream.
        down: Projection,
    },
    /// Gate and up on alternate rows of one matrix.
    Interleaved {
        /// That matrix.
        gate_up: Projection,
        /// The projection onto the stream.
        down: Projection,
    },
}

/// One matrix of a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    /// Its module within the network's.
    pub name: &'static str,
    /// What it is for.
    pub role: Role,
}

/// A router, and the experts that it chooses from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// The shape of each.
    pub mlp: Mlp,
    /// The router's module within the layer.
    pub router: &'static str,
    /// Whether that has a bias.
    pub router_bias: bool,
    /// The name of a bias that counts in choosing experts and not in weighing them, if there is one.
    pub choice_bias: Option<&'static str>,
    /// Whether experts form `n_group` groups, of which a token draws on a few.
    pub are_grouped: bool,
    /// The name of a table that gives each token id its experts, if the scores do not, and how many it gives.
    pub table: Option<(&'static str, usize)>,
    /// Set if the router reads the stream through a norm of its own, and divides that by the root of its width: the
    /// name of that norm's weight.
    pub router_norm: Option<&'static str>,
    /// The name of a factor on each expert's weight, if there is one.
    pub expert_scale: Option<&'static str>,
    /// Set if they read and write a projection of the stream.
    pub latent: Option<ExpertLatent>,
}

/// A space, narrower than the stream, that routed experts work in. Their router still reads the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLatent {
    /// Its width.
    pub width: usize,
    /// The modules that project onto it, and back.
    pub(crate) modules: [&'static str; 2],
    /// Whether those have biases.
    pub(crate) bias: bool,
}

impl MlpLayout {
    const USUAL_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    pub(crate) const DENSE: Self = Self::gated(Self::USUAL_NAMES, [Role::MlpGate, Role::MlpUp, Role::MlpDown]);
    pub(crate) const SHARED: Self = Self::shared(Self::USUAL_NAMES);
    pub(crate) const ROUTED: Self = Self::routed(Self::USUAL_NAMES);

    /// A routed expert with these names for its gate, up and down.
    pub(crate) const fn routed(names: [&'static str; 3]) -> Self {
        Self::gated(names, [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown])
    }

    /// A shared expert with those.
    pub(crate) const fn shared(names: [&'static str; 3]) -> Self {
        Self::gated(names, [Role::SharedGate, Role::SharedUp, Role::SharedDown])
    }

    /// One with the usual names, and these roles for its up and down.
    pub(crate) const fn ungated(up: Role, down: Role) -> Self {
        let [_, up_name, down_name] = Self::USUAL_NAMES;
        Self::Ungated { up: Projection { name: up_name, role: up }, down: Projection { name: down_name, role: down } }
    }

    const fn gated(names: [&'static str; 3], roles: [Role; 3]) -> Self {
        Self::Gated {
            gate: Projection { name: names[0], role: roles[0] },
            up: Projection { name: names[1], role: roles[1] },
            down: Projection { name: names[2], role: roles[2] },
        }
    }
}

impl Mlp {
    /// One without biases.
    pub(crate) fn new(module: &'static str, layout: MlpLayout, width: usize) -> Self {
        Self { module, layout, width, bias: false, is_clamped: false, output_gate: None }
    }

    /// The matrices that read its input, each with its number of rows.
    pub fn input_projections(&self) -> Vec<(Projection, usize)> {
        match self.layout {
            MlpLayout::Gated { gate, up, .. } => vec![(gate, self.width), (up, self.width)],
            MlpLayout::Ungated { up, .. } => vec![(up, self.width)],
            MlpLayout::Fused { gate_up, .. } | MlpLayout::Interleaved { gate_up, .. } => {
                vec![(gate_up, 2 * self.width)]
            }
        }
    }

    /// Its projection onto the stream.
    pub fn down(&self) -> Projection {
        match self.layout {
            MlpLayout::Gated { down, .. }
            | MlpLayout::Ungated { down, .. }
            | MlpLayout::Fused { down, .. }
            | MlpLayout::Interleaved { down, .. } => down,
        }
    }

    /// All its matrices, the down projection last.
    pub fn projections(&self) -> Vec<Projection> {
        self.input_projections().into_iter().map(|(projection, _)| projection).chain([self.down()]).collect()
    }
}

impl Experts {
    /// With a router that has no bias and no groups.
    pub(crate) fn new(router: &'static str, count: usize, mlp: Mlp) -> Self {
        Self {
            count,
            mlp,
            router,
            router_bias: false,
            choice_bias: None,
            are_grouped: false,
            table: None,
            router_norm: None,
            expert_scale: None,
            latent: None,
        }
    }

    /// How many values each reads and writes, in a model whose stream is `hidden` wide.
    pub fn hidden(&self, hidden: usize) -> usize {
        self.latent.map_or(hidden, |latent| latent.width)
    }
}
