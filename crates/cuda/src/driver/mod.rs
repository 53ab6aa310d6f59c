//! Every call into the CUDA driver, cuBLAS and cuSOLVER.
#![allow(unsafe_code)]

mod algebra;
mod alias;
mod arguments;
mod installation;
mod libraries;
mod loading;
mod memory;
mod queue;
mod status;
mod stream;
mod transfers;
mod uploads;

pub(crate) use self::arguments::INDEX_BYTES;
pub use self::installation::{Installation, InstalledGpu, OLDEST_CAPABILITY};
pub(crate) use self::memory::{Buffer, Context};
pub use self::queue::Activity;
pub(crate) use self::queue::Queue;
pub(crate) use self::transfers::{HostBlock, TRANSFER_SLOTS};
pub(crate) use self::uploads::UPLOAD_SLOTS;

pub(crate) type Result<T> = std::result::Result<T, narrowcast_compute::Error>;
