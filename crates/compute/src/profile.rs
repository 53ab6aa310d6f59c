//! What planning needs to know of a device, which need not be present.

/// The sizes in which a device works, and its memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceProfile {
    /// How many tokens, or rows of a weight, keep it busy.
    pub batch_tokens: usize,
    /// What the temporaries of one step of a calibration may take. It decides the order of sums, so it follows only
    /// from the kind of device, and never from a limit or from what is free.
    pub step_bytes: usize,
    /// The most experts that a calibration stacks into one operation.
    pub stacked_experts: usize,
    /// A grouped product is fastest if each group has a multiple of this many tokens.
    pub group_multiple: usize,
    /// `None` if its matrices are in the host's memory.
    pub memory: Option<DeviceMemory>,
}

/// What a device with memory of its own offers and costs.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// For matrices, staged weights and blocks.
    pub device_bytes: usize,
    /// What its driver and its own temporaries take beside that.
    pub reserved_bytes: usize,
    /// What its driver takes of the host's memory.
    pub host_bytes: usize,
}

/// How exactly a calibration multiplies and keeps activations. Sums are always taken in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Products round their operands where the device has faster instructions for that: to TF32 on a GPU, and to BF16
    /// on a CPU with BF16 dot products.
    Mixed,
    /// Nothing is narrower than f32.
    F32,
}
