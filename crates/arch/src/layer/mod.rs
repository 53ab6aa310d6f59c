//! A decoder layer as data, and the one walk through it.

pub(crate) mod compressed;
pub(crate) mod feed_forward;
pub(crate) mod mixer;
pub(crate) mod recurrent;
pub(crate) mod segments;

use self::feed_forward::{Experts, Mlp};
use self::mixer::Mixer;
use crate::tensor::Norm;

/// A list of residual connections, which change the stream in turn. No two of its tensors have the same role and
/// parameter, apart from those of different routed experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// What its tensors' names start with, such as `model.layers.3.`.
    pub prefix: String,
    connections: Vec<Connection>,
    /// Set if it then adds an embedding of its own, gated by the stream: the width of that.
    pub per_layer_input: Option<usize>,
    /// Whether it ends by multiplying the stream by a number of its own.
    pub has_scalar: bool,
}

/// Branches that read the same state of the stream, and the rule by which their outputs join it. Most have one branch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    /// Its place in its layer.
    pub index: u8,
    /// How it reads and writes the stream.
    pub rule: ResidualRule,
    branches: Vec<Branch>,
}

/// How a connection reads and writes the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResidualRule {
    /// Its outputs are added to the stream.
    Add,
    /// Their sum passes the norm of this name first.
    NormalizedSum(&'static str),
    /// It reads a weighted sum of several streams, and then mixes those with each other and with its outputs
    /// (Xie et al., 2025). The names of the tensors that give the weights start with this.
    Hyper(&'static str),
}

/// Normalizes the stream, gives the result to each of its blocks, and adds up their outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branch {
    index: u8,
    pub(crate) input_norm_module: &'static str,
    pub(crate) output_norm_module: Option<&'static str>,
    blocks: Vec<Block>,
}

/// What a branch computes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    /// Mixes the tokens of a sequence.
    Mixer(Mixer),
    /// A feed-forward that every token visits: a dense one, or a shared expert.
    Mlp(Mlp),
    /// Routed experts.
    Experts(Experts),
}

/// What is done at each step of [`Layer::walk`].
pub trait Visitor {
    /// A branch's normalized input, or what is known of it.
    type Input;
    /// Why the walk stops.
    type Error;

    /// Starts a connection.
    fn open(&mut self, _connection: &Connection) -> Result<(), Self::Error> {
        Ok(())
    }
    /// Starts a branch.
    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Self::Error>;
    /// Visits a mixer.
    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, input: &Self::Input) -> Result<(), Self::Error>;
    /// Visits a dense feed-forward or a shared expert.
    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, input: &Self::Input) -> Result<(), Self::Error>;
    /// Visits routed experts.
    fn experts(&mut self, branch: &Branch, experts: &Experts, input: &Self::Input) -> Result<(), Self::Error>;
    /// Ends a branch, after all its blocks.
    fn finish(&mut self, _input: Self::Input) -> Result<(), Self::Error> {
        Ok(())
    }
    /// Ends a connection, after all its branches.
    fn close(&mut self, _connection: &Connection) -> Result<(), Self::Error> {
        Ok(())
    }
}

impl Connection {
    pub(crate) fn new(rule: ResidualRule, branches: Vec<Branch>) -> Self {
        assert!(rule != ResidualRule::Add || branches.len() == 1, "a second branch would read the first one's output");
        Self { index: 0, rule, branches }
    }

    pub(crate) fn plain(branch: Branch) -> Self {
        Self::new(ResidualRule::Add, vec![branch])
    }

    /// Its branches.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }
}

impl Branch {
    /// Blocks side by side behind one norm.
    pub(crate) fn new(norm: &'static str, blocks: Vec<Block>) -> Self {
        Self { index: 0, input_norm_module: norm, output_norm_module: None, blocks }
    }

    /// A block with a norm after it as well as before.
    pub(crate) fn between_norms(before: &'static str, block: Block, after: &'static str) -> Self {
        Self { output_norm_module: Some(after), ..Self::new(before, vec![block]) }
    }

    /// The norm that its blocks read.
    pub fn input_norm(&self) -> Norm {
        Norm::BranchInput(self.index)
    }

    /// The norm on its output, if it has one.
    pub fn output_norm(&self) -> Option<Norm> {
        self.output_norm_module.map(|_| Norm::BranchOutput(self.index))
    }

    /// Whether its routed experts are summed by themselves, since a norm or a projection follows them.
    pub fn sums_apart(&self, experts: &Experts) -> bool {
        self.output_norm_module.is_some() || experts.latent.is_some()
    }

    /// What it computes.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }
}

impl Layer {
    /// One whose branches each add to the stream in turn.
    pub(crate) fn new(prefix: String, branches: impl IntoIterator<Item = Branch>) -> Self {
        Self::of_connections(prefix, branches.into_iter().map(Connection::plain).collect())
    }

    pub(crate) fn of_connections(prefix: String, mut connections: Vec<Connection>) -> Self {
        for (index, connection) in (0..).zip(&mut connections) {
            connection.index = index;
        }
        for (index, branch) in (0..).zip(connections.iter_mut().flat_map(|connection| &mut connection.branches)) {
            branch.index = index;
        }
        Self { prefix, connections, per_layer_input: None, has_scalar: false }
    }

    /// Takes a visitor through every block, in the order that they run.
    pub fn walk<V: Visitor>(&self, visitor: &mut V) -> Result<(), V::Error> {
        for connection in &self.connections {
            visitor.open(connection)?;
            for branch in &connection.branches {
                let input = visitor.normalize(branch)?;
                for block in &branch.blocks {
                    match block {
                        Block::Mixer(mixer) => visitor.mixer(branch, mixer, &input)?,
                        Block::Mlp(mlp) => visitor.mlp(branch, mlp, &input)?,
                        Block::Experts(experts) => visitor.experts(branch, experts, &input)?,
                    }
                }
                visitor.finish(input)?;
            }
            visitor.close(connection)?;
        }
        Ok(())
    }

    /// Its connections, in the order that they run.
    pub fn connections(&self) -> &[Connection] {
        &self.connections
    }

    /// The blocks of all its branches.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.connections.iter().flat_map(|connection| &connection.branches).flat_map(|branch| &branch.blocks)
    }

    /// Its mixer, if it has one.
    pub fn mixer(&self) -> Option<&Mixer> {
        self.blocks().find_map(|block| if let Block::Mixer(mixer) = block { Some(mixer) } else { None })
    }

    /// Its dense feed-forward or its shared expert, if it has one.
    pub fn mlp(&self) -> Option<&Mlp> {
        self.blocks().find_map(|block| if let Block::Mlp(mlp) = block { Some(mlp) } else { None })
    }

    /// Its routed experts, if it has them.
    pub fn experts(&self) -> Option<&Experts> {
        self.blocks().find_map(|block| if let Block::Experts(experts) = block { Some(experts) } else { None })
    }
}
