//! A stream, with the pinned memory and the temporaries of the operation that is using it.
//!
//! Device addresses are plain numbers here. A wrong one can corrupt results or fail the context, but not host memory.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::handles::LibraryHandles;
use super::{Buffer, Context, Result, ReturnCode, output};
use crate::blas::{DeviceView, F32_BYTES};

/// The host fills one pinned buffer while the other is on its way.
pub(crate) const PINNED_BUFFERS: usize = 2;
/// The size of each.
pub(crate) const PINNED_BYTES: usize = 8 << 20;
/// Kernels take lists of indices as `u32`.
pub(crate) const INDEX_BYTES: usize = size_of::<u32>();
/// The threads of a block, in every launch.
const BLOCK_THREADS: usize = 256;

/// A field of a kernel's struct, all of whose fields are 8-byte words.
pub(crate) trait Argument {
    fn push(&self, words: &mut Vec<u64>);
}

/// A device address.
impl Argument for u64 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self);
    }
}

impl Argument for usize {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self as u64);
    }
}

impl Argument for bool {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(u64::from(*self));
    }
}

/// The kernel takes it as a `double`.
impl Argument for f32 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(f64::from(*self).to_bits());
    }
}

impl Argument for DeviceView {
    fn push(&self, words: &mut Vec<u64>) {
        words.extend([self.address, self.stride as u64, self.rows as u64, self.columns as u64]);
    }
}

/// Page-locked host memory, through which uploads pass.
#[derive(Clone, Copy)]
struct PinnedBuffer {
    memory: *mut c_void,
    /// Recorded after the last copy out of it.
    copied: sys::CUevent,
}

pub(crate) struct Lane {
    pub(super) handles: LibraryHandles,
    stream: sys::CUstream,
    pinned: Vec<PinnedBuffer>,
    temporaries: Vec<Buffer>,
    context: Arc<Context>,
}

// SAFETY: one thread has a lane at a time, and enters the context before it uses that.
unsafe impl Send for Lane {}

impl Lane {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let stream = context.stream()?;
        let mut lane = Self {
            handles: LibraryHandles::new(stream)?,
            stream,
            pinned: Vec::new(),
            temporaries: Vec::new(),
            context: context.clone(),
        };
        for _ in 0..PINNED_BUFFERS {
            let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: the pointer is to a live handle.
            let copied = output(null_mut(), "cuEventCreate", |to| unsafe { sys::cuEventCreate(to, flags) })?;
            // SAFETY: the pointer is to a live pointer.
            let memory =
                output(null_mut(), "cuMemHostAlloc", |to| unsafe { sys::cuMemHostAlloc(to, PINNED_BYTES, 0) })?;
            lane.pinned.push(PinnedBuffer { memory, copied });
        }
        Ok(lane)
    }

    /// Its content is undefined.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.context.allocate(bytes, self.stream)
    }

    /// The address of device memory that lasts until the next [`Self::finish`].
    pub fn temporary(&mut self, bytes: usize) -> Result<u64> {
        let buffer = self.allocate(bytes)?;
        Ok(self.keep(buffer))
    }

    pub fn temporary_matrix(&mut self, rows: usize, columns: usize) -> Result<DeviceView> {
        Ok(DeviceView::dense(self.temporary(F32_BYTES * rows * columns)?, rows, columns))
    }

    /// Holds a buffer until the next [`Self::finish`].
    pub fn keep(&mut self, buffer: Buffer) -> u64 {
        let address = buffer.address;
        self.temporaries.push(buffer);
        address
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

    pub fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        for (chunk, address) in bytes.chunks(PINNED_BYTES).zip((buffer.address..).step_by(PINNED_BYTES)) {
            self.pinned.swap(0, 1);
            let PinnedBuffer { memory, copied } = self.pinned[0];
            // SAFETY: the chunk fits the pinned buffer, whose last copy is over once its event has passed.
            unsafe {
                sys::cuEventSynchronize(copied).check("an upload")?;
                memory.cast::<u8>().copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                sys::cuMemcpyHtoDAsync_v2(address, memory, chunk.len(), self.stream).check("an upload")?;
                sys::cuEventRecord(copied, self.stream).check("an upload")?;
            }
        }
        Ok(buffer)
    }

    pub fn download<T: bytemuck::Pod>(&mut self, address: u64, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        if count > 0 {
            // SAFETY: the vector has that many bytes, any of which make a `T`, and outlives the wait.
            unsafe {
                sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, size_of_val(&values[..]), self.stream)
            }
            .check("a download")?;
        }
        self.wait()?;
        Ok(values)
    }

    /// Sets a view without gaps to zeros.
    pub fn clear(&mut self, view: DeviceView) -> Result<()> {
        if view.values() == 0 {
            return Ok(());
        }
        // SAFETY: it writes device memory alone.
        unsafe { sys::cuMemsetD8Async(view.address, 0, F32_BYTES * view.values(), self.stream) }
            .check("cuMemsetD8Async")
    }

    /// Runs a kernel once for each index below `count`, with the fields of its struct in order.
    pub fn launch(&mut self, name: &CStr, count: usize, fields: &[&dyn Argument]) -> Result<()> {
        // The driver reads as much as the kernel's struct takes, so there is always more than that here.
        const MAX_WORDS: usize = 64;
        if count == 0 {
            return Ok(());
        }
        // Every struct starts with its own size in words, and then the count.
        let mut words = vec![0, count as u64];
        for field in fields {
            field.push(&mut words);
        }
        words[0] = words.len() as u64;
        words.resize(MAX_WORDS, 0);
        let kernel = self.context.kernel(name)?;
        let mut parameters = [words.as_mut_ptr().cast()];
        let blocks = count.div_ceil(BLOCK_THREADS) as u32;
        let threads = BLOCK_THREADS as u32;
        // SAFETY: the kernel has one parameter, which the driver copies before it returns.
        unsafe {
            sys::cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.stream,
                parameters.as_mut_ptr(),
                null_mut(),
            )
        }
        .check(&name.to_string_lossy())
    }

    /// Waits for all that was started, and frees the temporaries.
    pub fn finish(&mut self) -> Result<()> {
        let outcome = self.wait();
        self.temporaries.clear();
        outcome
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the lane.
        unsafe { sys::cuStreamSynchronize(self.stream) }.check("a kernel")
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: each was made in `new`, and every operation has finished.
            unsafe {
                self.handles.destroy();
                for &PinnedBuffer { memory, copied } in &self.pinned {
                    sys::cuMemFreeHost(memory);
                    sys::cuEventDestroy_v2(copied);
                }
                sys::cuStreamDestroy_v2(self.stream);
            }
        }
    }
}
