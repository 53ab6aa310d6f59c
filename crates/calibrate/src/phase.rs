//! The parts of a layer's calibration, by which a benchmark divides its time.

/// What a calibration is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Reads the layer's weights on the host, and before the first layer the embedding.
    Reading,
    /// Gathers the statistics of a branch's input, and routes the tokens.
    InputStatistics,
    /// Runs the source up to an output projection.
    SourcePass,
    /// Factors Hessians and rounds weights.
    Gptq,
    /// Runs the quantized model up to an output projection, and gathers that one's statistics.
    QuantizedPass,
    /// Adds a branch's outputs to the streams.
    Outputs,
    /// Runs the held-out text.
    HeldOut,
}

impl Phase {
    /// Its name in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reading => "reading weights",
            Self::InputStatistics => "input statistics",
            Self::SourcePass => "source pass",
            Self::Gptq => "GPTQ",
            Self::QuantizedPass => "quantized pass",
            Self::Outputs => "adding outputs",
            Self::HeldOut => "held-out text",
        }
    }
}
