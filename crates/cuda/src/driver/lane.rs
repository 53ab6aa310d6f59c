//! A stream, with the pinned memory and the temporaries of the operation that is using it.
//!
//! Device addresses are plain numbers here. A wrong one can corrupt results or fail the context, but not host memory.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::libraries::Libraries;
use super::{Buffer, Context, Result, ReturnCode, output};
use crate::blas::DeviceView;

/// A lane has two buffers of this size: the host fills one while the other is on its way.
pub(crate) const PINNED_BYTES: usize = 8 << 20;
const BLOCK_THREADS: usize = 256;

/// A field of a kernel's struct.
pub(crate) trait Argument {
    fn push(&self, words: &mut Vec<u64>);
}

macro_rules! arguments {
    ($($type:ty: |$value:ident| $words:expr;)*) => {$(
        impl Argument for $type {
            fn push(&self, words: &mut Vec<u64>) {
                let $value = *self;
                words.extend($words);
            }
        }
    )*};
}

arguments! {
    u64: |address| [address];
    usize: |count| [count as u64];
    bool: |flag| [u64::from(flag)];
    f32: |number| [f64::from(number).to_bits()];
    DeviceView: |span| [span.address, span.stride as u64, span.rows as u64, span.columns as u64];
}

pub(crate) struct Lane {
    pub(super) libraries: Libraries,
    stream: sys::CUstream,
    /// Each with the event after its last copy.
    pinned: Vec<(*mut c_void, sys::CUevent)>,
    temporaries: Vec<Buffer>,
    context: Arc<Context>,
}

// SAFETY: one thread has a lane at a time, and enters the context before it uses that.
unsafe impl Send for Lane {}

impl Lane {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let stream = context.stream()?;
        let mut lane = Self {
            libraries: Libraries::new(stream)?,
            stream,
            pinned: Vec::new(),
            temporaries: Vec::new(),
            context: context.clone(),
        };
        for _ in 0..2 {
            // SAFETY: both pointers are to live handles.
            lane.pinned.push(unsafe {
                let event = output(null_mut(), "cuEventCreate", |to| {
                    sys::cuEventCreate(to, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)
                })?;
                (output(null_mut(), "cuMemHostAlloc", |to| sys::cuMemHostAlloc(to, PINNED_BYTES, 0))?, event)
            });
        }
        Ok(lane)
    }

    /// Its content is undefined.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.context.allocate(bytes, self.stream)
    }

    /// DeviceMemory until the next [`Self::finish`].
    pub fn temporary(&mut self, bytes: usize) -> Result<u64> {
        let buffer = self.allocate(bytes)?;
        Ok(self.keep(buffer))
    }

    pub fn temporary_matrix(&mut self, rows: usize, columns: usize) -> Result<DeviceView> {
        Ok(DeviceView::dense(self.temporary(4 * rows * columns)?, rows, columns))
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

    /// A temporary with these numbers, as `u32`.
    pub fn send_indices(&mut self, indices: impl IntoIterator<Item = usize>) -> Result<u64> {
        self.send(&Vec::from_iter(indices.into_iter().map(|index| u32::try_from(index).unwrap_or(u32::MAX))))
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate(bytes.len())?;
        for (piece, address) in bytes.chunks(PINNED_BYTES).zip((buffer.address..).step_by(PINNED_BYTES)) {
            self.pinned.swap(0, 1);
            let (room, copied) = self.pinned[0];
            // SAFETY: the piece fits the pinned buffer, whose last copy is over once its event has passed.
            unsafe {
                sys::cuEventSynchronize(copied).doing("an upload")?;
                room.cast::<u8>().copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                sys::cuMemcpyHtoDAsync_v2(address, room, piece.len(), self.stream).doing("an upload")?;
                sys::cuEventRecord(copied, self.stream).doing("an upload")?;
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
            .doing("a download")?;
        }
        self.wait().map(|()| values)
    }

    /// Sets a span without gaps to zeros.
    pub fn clear(&mut self, span: DeviceView) -> Result<()> {
        if span.values() == 0 {
            return Ok(());
        }
        // SAFETY: it writes device memory alone.
        unsafe { sys::cuMemsetD8Async(span.address, 0, 4 * span.values(), self.stream) }.doing("cuMemsetD8Async")
    }

    /// Runs a kernel once for each index below `count`, with the fields of its struct in order.
    pub fn launch(&mut self, name: &CStr, count: usize, fields: &[&dyn Argument]) -> Result<()> {
        // The driver reads as much as the kernel's struct takes, so there is always more than that here.
        const MOST_WORDS: usize = 64;
        if count == 0 {
            return Ok(());
        }
        let mut words = vec![0, count as u64];
        fields.iter().for_each(|field| field.push(&mut words));
        words[0] = words.len() as u64;
        words.resize(MOST_WORDS, 0);
        let kernel = self.context.kernel(name)?;
        let mut parameters = [words.as_mut_ptr().cast()];
        let [blocks, threads] = [count.div_ceil(BLOCK_THREADS), BLOCK_THREADS].map(|size| size as u32);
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
        .doing(&name.to_string_lossy())
    }

    /// Waits for all that was started, and frees the temporaries.
    pub fn finish(&mut self) -> Result<()> {
        let outcome = self.wait();
        self.temporaries.clear();
        outcome
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the lane.
        unsafe { sys::cuStreamSynchronize(self.stream) }.doing("a kernel")
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.context.enter().is_ok() {
            // SAFETY: each was made in `new`, and every operation has finished.
            unsafe {
                self.libraries.destroy();
                for &(room, event) in &self.pinned {
                    sys::cuMemFreeHost(room);
                    sys::cuEventDestroy_v2(event);
                }
                sys::cuStreamDestroy_v2(self.stream);
            }
        }
    }
}
