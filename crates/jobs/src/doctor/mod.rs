//! The `doctor` job. It makes its own models and tokens, so the binary alone is enough.

mod bench;
mod report;
mod run;
mod synthetic;
mod trials;

pub use report::{BenchReport, DeviceCheck, DoctorReport, GpuReport, PhaseReport};
pub use run::DoctorOptions;
pub(crate) use run::doctor;
