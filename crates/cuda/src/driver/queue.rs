//! The work that the host hands to a GPU. It runs in order, and the host waits for it only to download.
//!
//! Device addresses are plain numbers here. A wrong one can corrupt results or fail the context.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::{AddAssign, Sub};
use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaModule};
use cudarc::nvrtc::Ptx;

use super::arguments::Argument;
use super::libraries::LibraryHandles;
use super::status::DriverResult;
use super::transfers::Transfers;
use super::uploads::UploadRing;
use super::{Buffer, Context, Installation, Result};
use crate::blas::{DeviceView, F32_BYTES};

const PTX: &str = include_str!("../../kernels/all.ptx");
/// The threads of a block, in every launch.
const BLOCK_THREADS: usize = 256;
/// The driver reads as much as a kernel's struct takes, so a launch always passes more than that.
const ARGUMENT_WORDS: usize = 64;

/// What the host has asked of a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Kernels, and calls of cuBLAS and cuSOLVER.
    pub launches: u64,
    /// How often the host waited for the GPU.
    pub waits: u64,
    /// The bytes that crossed to the GPU.
    pub bytes_to_device: u64,
    /// The bytes that crossed back.
    pub bytes_to_host: u64,
}

impl Sub for Activity {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            launches: self.launches - earlier.launches,
            waits: self.waits - earlier.waits,
            bytes_to_device: self.bytes_to_device - earlier.bytes_to_device,
            bytes_to_host: self.bytes_to_host - earlier.bytes_to_host,
        }
    }
}

impl AddAssign for Activity {
    fn add_assign(&mut self, more: Self) {
        self.launches += more.launches;
        self.waits += more.waits;
        self.bytes_to_device += more.bytes_to_device;
        self.bytes_to_host += more.bytes_to_host;
    }
}

pub(crate) struct Queue {
    pub activity: Activity,
    /// It is dropped first, and then waits for all work, which may still use any of the others.
    uploads: UploadRing,
    pub(super) transfers: Transfers,
    pub(super) handles: LibraryHandles,
    module: Arc<CudaModule>,
    kernels: HashMap<&'static str, CudaFunction>,
    temporaries: Vec<Buffer>,
    pub(super) context: Arc<Context>,
}

impl Queue {
    /// Uploads and transfers go in pieces of at most `slot_bytes`.
    pub fn new(installation: &Installation, context: Arc<Context>, slot_bytes: usize) -> Result<Self> {
        Ok(Self {
            activity: Activity::default(),
            module: context.cuda.load_module(Ptx::from_src(PTX)).during("loading the kernels")?,
            handles: LibraryHandles::new(installation, &context)?,
            uploads: UploadRing::new(&context, slot_bytes)?,
            transfers: Transfers::new(&context, slot_bytes)?,
            kernels: HashMap::new(),
            temporaries: Vec::new(),
            context,
        })
    }

    /// Queues some work from the calling thread, and then frees its temporaries in the order of the stream.
    pub fn scope<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.context.cuda.bind_to_thread().during("earlier work")?;
        let outer = self.temporaries.len();
        let result = work(self);
        self.temporaries.truncate(outer);
        result
    }

    /// Its content is undefined.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.context.allocate(bytes)
    }

    /// The address of device memory that lasts to the end of the [`Self::scope`].
    pub fn temporary(&mut self, bytes: usize) -> Result<u64> {
        let buffer = self.allocate(bytes)?;
        Ok(self.keep(buffer))
    }

    pub fn temporary_matrix(&mut self, rows: usize, columns: usize) -> Result<DeviceView> {
        Ok(DeviceView::dense(self.temporary(F32_BYTES * rows * columns)?, rows, columns))
    }

    /// A temporary with these values.
    pub fn send<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<u64> {
        let buffer = self.upload(bytemuck::cast_slice(values))?;
        Ok(self.keep(buffer))
    }

    /// A temporary with these numbers, as `u32`. One that does not fit becomes `u32::MAX`.
    pub fn send_indices(&mut self, indices: impl IntoIterator<Item = usize>) -> Result<u64> {
        let narrowed = indices.into_iter().map(|index| u32::try_from(index).unwrap_or(u32::MAX));
        self.send(&Vec::from_iter(narrowed))
    }

    /// A temporary with these addresses.
    pub fn send_addresses(&mut self, addresses: impl IntoIterator<Item = u64>) -> Result<u64> {
        self.send(&Vec::from_iter(addresses))
    }

    fn keep(&mut self, buffer: Buffer) -> u64 {
        let address = buffer.address;
        self.temporaries.push(buffer);
        address
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        self.uploads.send(&self.context, buffer.address, bytes, &mut self.activity)?;
        Ok(buffer)
    }

    pub fn download<T: bytemuck::Pod>(&mut self, address: u64, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        if count > 0 {
            self.activity.bytes_to_host += size_of_val(&values[..]) as u64;
            self.activity.waits += 1;
            // SAFETY: any bytes make a `T`, and the vector outlives the wait.
            unsafe { self.context.compute.copy_to_host(bytemuck::cast_slice_mut::<T, u8>(&mut values), address) }?;
            self.finish()?;
        }
        Ok(values)
    }

    /// Waits for all kernels so far.
    pub fn finish(&self) -> Result<()> {
        self.context.compute.finish()
    }

    /// Sets a view without gaps to zeros.
    pub fn clear(&mut self, view: DeviceView) -> Result<()> {
        if view.values() == 0 {
            return Ok(());
        }
        self.activity.launches += 1;
        self.context.compute.clear(view.address, F32_BYTES * view.values())
    }

    /// Runs a kernel once for each index below `count`, with the fields of its struct in order.
    pub fn launch(&mut self, name: &'static str, count: usize, fields: &[&dyn Argument]) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        // Every struct starts with its own size in words, and then the count.
        let mut words = vec![0, count as u64];
        for field in fields {
            field.push(&mut words);
        }
        words[0] = words.len() as u64;
        words.resize(ARGUMENT_WORDS, 0);

        let kernel = match self.kernels.entry(name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(self.module.load_function(name).during(name)?),
        };
        let blocks = count.div_ceil(BLOCK_THREADS) as u32;
        self.activity.launches += 1;
        // SAFETY: every kernel takes one struct, which is smaller than these words.
        unsafe { self.context.compute.launch(kernel, name, [blocks, BLOCK_THREADS as u32], &mut words) }
    }
}
