//! A decoder layer as data, and the one walk through it.

pub(crate) mod feed_forward;
pub(crate) mod mixer;
pub(crate) mod segments;

use self::feed_forward::{Experts, Mlp};
use self::mixer::Mixer;
use crate::tensor::Norm;

/// A list of branches, each of which adds to the residual stream in turn. No two of its tensors have the same role and
/// parameter, apart from those of different routed experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// What its tensors' names start with, such as `model.layers.3.`.
    pub prefix: String,
    branches: Vec<Branch>,
}

/// Normalizes the stream, gives the result to each of its blocks, and adds their outputs to the stream.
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

    /// Starts a branch.
    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Self::Error>;
    /// Visits a mixer.
    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, input: &Self::Input) -> Result<(), Self::Error>;
    /// Visits a dense feed-forward or a shared expert.
    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, input: &Self::Input) -> Result<(), Self::Error>;
    /// Visits routed experts.
    fn experts(&mut self, experts: &Experts, input: &Self::Input) -> Result<(), Self::Error>;
    /// Ends a branch, after all its blocks.
    fn finish(&mut self, _input: Self::Input) -> Result<(), Self::Error> {
        Ok(())
    }
}

impl Branch {
    /// Blocks side by side behind one norm.
    pub(crate) fn new(norm: &'static str, blocks: Vec<Block>) -> Self {
        Self { index: 0, input_norm_module: norm, output_norm_module: None, blocks }
    }

    /// A mixer or a feed-forward with a norm after it as well as before.
    pub(crate) fn between_norms(before: &'static str, block: Block, after: &'static str) -> Self {
        assert!(!matches!(block, Block::Experts(_)), "experts add to the stream one by one, so no norm can follow");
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

    /// What it computes.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }
}

impl Layer {
    pub(crate) fn new(prefix: String, branches: impl IntoIterator<Item = Branch>) -> Self {
        let branches = (0..).zip(branches).map(|(index, branch)| Branch { index, ..branch });
        Self { prefix, branches: branches.collect() }
    }

    /// Takes a visitor through every block, in the order that they run.
    pub fn walk<V: Visitor>(&self, visitor: &mut V) -> Result<(), V::Error> {
        for branch in &self.branches {
            let input = visitor.normalize(branch)?;
            for block in &branch.blocks {
                match block {
                    Block::Mixer(mixer) => visitor.mixer(branch, mixer, &input)?,
                    Block::Mlp(mlp) => visitor.mlp(branch, mlp, &input)?,
                    Block::Experts(experts) => visitor.experts(experts, &input)?,
                }
            }
            visitor.finish(input)?;
        }
        Ok(())
    }

    /// Its branches, in the order that they run.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// The blocks of all its branches.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.branches.iter().flat_map(|branch| &branch.blocks)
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
