//! The `doctor` job. It makes its own models and tokens, so the binary alone is enough.

mod report;
mod run;
mod synthetic;
mod trials;

pub use report::{BenchReport, DeviceCheck, DoctorReport, GpuReport};
pub use run::DoctorOptions;
pub(crate) use run::doctor;
