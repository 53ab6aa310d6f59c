//! A GPU's context, its memory under a limit, and pinned memory on the host.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr, PinnedHostSlice, result, sys};
use narrowcast_compute::Error;

use super::Result;
use super::status::DriverResult;
use super::stream::Stream;

pub(crate) struct Context {
    pub(super) cuda: Arc<CudaContext>,
    /// Every kernel runs on it, and every buffer is allocated and freed in its order.
    pub(super) compute: Stream,
    limit_bytes: AtomicUsize,
    used_bytes: AtomicUsize,
}

/// Memory on the GPU. It may be dropped while work on the compute stream still uses it.
pub struct Buffer {
    /// `None` if it has no bytes.
    _slice: Option<CudaSlice<u8>>,
    context: Arc<Context>,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

/// Page-locked host memory, which the GPU's copy engines and kernels can reach.
pub(super) struct Pinned {
    slice: PinnedHostSlice<u8>,
    start: usize,
    /// Where kernels see it.
    pub device_address: u64,
}

impl Context {
    /// For a card that [`Installation::card`](super::Installation::card) has accepted.
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let cuda = CudaContext::new(index).during("opening it")?;
        // SAFETY: only `transfers` uses buffers on other streams, and it orders that work with events of its own.
        unsafe { cuda.disable_event_tracking() };
        let compute = Stream::new(&cuda)?;
        Ok(Arc::new(Self { cuda, compute, limit_bytes: AtomicUsize::new(0), used_bytes: AtomicUsize::new(0) }))
    }

    pub fn free_bytes(&self) -> Result<usize> {
        Ok(self.cuda.mem_get_info().during("asking for its free memory")?.0)
    }

    /// Allows buffers of so many bytes in all. A GPU with a memory pool keeps that much for reuse.
    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        self.limit_bytes.store(bytes, Relaxed);
        if !self.cuda.has_async_alloc() {
            return Ok(());
        }
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut threshold = bytes as u64;
        // SAFETY: the device is the context's, and this attribute is a 64-bit integer.
        let outcome = unsafe {
            let pool = result::device::get_default_mem_pool(self.cuda.cu_device());
            pool.and_then(|pool| result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()))
        };
        outcome.during("setting up its memory pool")
    }

    pub(super) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        // The buffer comes first, so that dropping it takes its bytes off the count if a later step fails.
        let mut buffer = Buffer { _slice: None, context: self.clone(), address: 0, bytes };
        if self.used_bytes.fetch_add(bytes, Relaxed) + bytes > self.limit_bytes.load(Relaxed) {
            return Err(Error::new(
                "the run needs more GPU memory than it may take",
                "Raise --device-memory, or lower --length",
            ));
        }
        if bytes > 0 {
            // SAFETY: any bytes are valid, and the host reads them only as such.
            let slice = unsafe { self.compute.cuda.alloc::<u8>(bytes) }.during("an allocation")?;
            buffer.address = slice.device_ptr(&self.compute.cuda).0;
            buffer._slice = Some(slice);
        }
        Ok(buffer)
    }

    pub(super) fn pin(&self, bytes: usize) -> Result<Pinned> {
        let mut device_address = 0;
        // SAFETY: any bytes are valid. The first pointer is to a live integer, and the second to mapped memory.
        let pinned = unsafe {
            self.cuda.alloc_pinned_with_flags::<u8>(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP).and_then(|mut slice| {
                let start = slice.as_mut_ptr()?;
                sys::cuMemHostGetDevicePointer_v2(&mut device_address, start.cast(), 0).result()?;
                Ok(Pinned { slice, start: start.expose_provenance(), device_address })
            })
        };
        pinned.during("pinning the host's memory").map_err(|error| Error::new(error.cause, "Lower --memory"))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // The pool outlives this context if the process has another user of the GPU. A failure leaves nothing to do.
        if self.set_limit(0).is_ok() {
            self.cuda.synchronize().ok();
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // cudarc frees the slice on whatever thread drops it, and does not make the context current there.
        self.context.cuda.record_err(self.context.cuda.bind_to_thread());
        self.context.used_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Pinned {
    /// Some of its bytes. They are no slice, since the GPU may be using them.
    pub fn bytes(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.slice.len());
        std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.start + range.start), range.len())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // Work on any stream may still use it, above all after an error.
        let cuda = self.slice.context();
        cuda.record_err(cuda.synchronize());
    }
}
