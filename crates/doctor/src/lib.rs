//! The `doctor` job. It makes its own models and tokens, so the binary alone is enough.

mod doctor;
mod report;
mod shapes;
mod synthetic;
mod trials;

pub use doctor::{DoctorOptions, doctor};
pub use report::{BenchReport, DeviceCheck, DoctorReport, GpuReport};

/// Why the doctor stopped before it had an answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It could not start.
    #[error(transparent)]
    Job(#[from] narrowcast_job::Error),
    /// A trial calibration stopped.
    #[error(transparent)]
    Convert(#[from] narrowcast_convert::Error),
    /// A trial verification stopped.
    #[error(transparent)]
    Verify(#[from] narrowcast_verify::Error),
    /// Its files could not be written.
    #[error("cannot write the trial's model: {0}. Name another folder with --scratch")]
    Scratch(#[from] std::io::Error),
}
