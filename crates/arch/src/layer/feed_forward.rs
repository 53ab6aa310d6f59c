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
}

impl MlpLayout {
    const USUAL_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
    pub(crate) const DENSE: Self = Self::gated(Self::USUAL_NAMES, [Role::MlpGate, Role::MlpUp, Role::MlpDown]);
    pub(crate) const SHARED: Self =
        Self::gated(Self::USUAL_NAMES, [Role::SharedGate, Role::SharedUp, Role::SharedDown]);
    pub(crate) const ROUTED: Self = Self::routed(Self::USUAL_NAMES);

    /// A routed expert with these names for its gate, up and down.
    pub(crate) const fn routed(names: [&'static str; 3]) -> Self {
        Self::gated(names, [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown])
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
        Self { module, layout, width, bias: false, output_gate: None }
    }

    /// The matrices that read its input, each with its number of rows.
    pub fn input_projections(&self) -> Vec<(Projection, usize)> {
        match self.layout {
            MlpLayout::Gated { gate, up, .. } => vec![(gate, self.width), (up, self.width)],
            MlpLayout::Fused { gate_up, .. } | MlpLayout::Interleaved { gate_up, .. } => {
                vec![(gate_up, 2 * self.width)]
            }
        }
    }

    /// Its projection onto the stream.
    pub fn down(&self) -> Projection {
        match self.layout {
            MlpLayout::Gated { down, .. } | MlpLayout::Fused { down, .. } | MlpLayout::Interleaved { down, .. } => down,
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
        Self { count, mlp, router, router_bias: false, choice_bias: None, are_grouped: false }
    }
}
