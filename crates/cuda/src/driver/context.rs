//! A GPU's context, its kernels, and its memory under a limit.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys;
use narrowcast_compute::Error;

use super::{Result, ReturnCode, output};

const PTX: &str = include_str!("../../kernels/all.ptx");

pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    module: sys::CUmodule,
    pool: sys::CUmemoryPool,
    /// Buffers are freed on it. No work on them is in flight by then.
    free_stream: sys::CUstream,
    limit_bytes: AtomicUsize,
    used_bytes: AtomicUsize,
}

// SAFETY: the driver's handles may be used from any thread on which the context is current, which `enter` sees to.
unsafe impl Send for Context {}
// SAFETY: as above; the driver locks them itself.
unsafe impl Sync for Context {}

impl Context {
    /// For a card that [`Installation::card`](super::Installation::card) has accepted.
    pub fn open(index: usize) -> Result<Self> {
        let ptx = CString::new(PTX).expect("PTX is text");
        // SAFETY: the driver is initialized, and every pointer is to a live value.
        unsafe {
            let device = output(0, "cuDeviceGet", |to| sys::cuDeviceGet(to, index as i32))?;
            let handle =
                output(null_mut(), "cuDevicePrimaryCtxRetain", |to| sys::cuDevicePrimaryCtxRetain(to, device))?;
            // It is built before the calls that may fail, so that dropping it releases the primary context.
            let mut context = Self {
                device,
                handle,
                module: null_mut(),
                pool: null_mut(),
                free_stream: null_mut(),
                limit_bytes: AtomicUsize::new(0),
                used_bytes: AtomicUsize::new(0),
            };
            context.enter()?;
            context.module =
                output(null_mut(), "cuModuleLoadData", |to| sys::cuModuleLoadData(to, ptx.as_ptr().cast()))?;
            context.pool =
                output(null_mut(), "cuDeviceGetDefaultMemPool", |to| sys::cuDeviceGetDefaultMemPool(to, device))?;
            context.free_stream = context.stream()?;
            Ok(context)
        }
    }

    /// Makes it the calling thread's current context.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { sys::cuCtxSetCurrent(self.handle) }.check("cuCtxSetCurrent")
    }

    pub fn free_bytes(&self) -> Result<usize> {
        // SAFETY: both pointers are to live integers.
        output(0, "cuMemGetInfo", |free| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) })
    }

    /// Allows buffers of so many bytes in all, and has the pool keep that much for reuse.
    pub fn set_limit(&self, bytes: usize) -> Result<()> {
        self.limit_bytes.store(bytes, Relaxed);
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut threshold = bytes as u64;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { sys::cuMemPoolSetAttribute(self.pool, attribute, (&raw mut threshold).cast()) }
            .check("cuMemPoolSetAttribute")
    }

    pub(super) fn stream(&self) -> Result<sys::CUstream> {
        // SAFETY: the pointer is to a live handle.
        output(null_mut(), "cuStreamCreate", |to| unsafe {
            sys::cuStreamCreate(to, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
        })
    }

    pub(super) fn kernel(&self, name: &CStr) -> Result<sys::CUfunction> {
        // SAFETY: the module is loaded, and the name ends in a zero.
        output(null_mut(), "cuModuleGetFunction", |to| unsafe {
            sys::cuModuleGetFunction(to, self.module, name.as_ptr())
        })
    }

    /// The buffer may be used on `stream` at once, and on others once that has been waited for.
    pub(super) fn allocate(self: &Arc<Self>, bytes: usize, stream: sys::CUstream) -> Result<Buffer> {
        // The buffer comes first, so that dropping it takes its bytes off the count if a later step fails.
        let mut buffer = Buffer { context: self.clone(), address: 0, bytes };
        let used_bytes = self.used_bytes.fetch_add(bytes, Relaxed) + bytes;
        if used_bytes > self.limit_bytes.load(Relaxed) {
            return Err(Error::new(
                "the run needs more GPU memory than it may take",
                "Raise --device-memory, or lower --length",
            ));
        }
        if bytes > 0 {
            // SAFETY: the pointer is to a live integer, and the stream is of this context.
            buffer.address = output(0, "cuMemAllocAsync", |to| unsafe { sys::cuMemAllocAsync(to, bytes, stream) })?;
        }
        Ok(buffer)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every buffer and lane holds the context, so none is left. The stream is made last, so with it
        // all else exists. A failure here leaves nothing to do.
        unsafe {
            if self.enter().is_ok() && !self.free_stream.is_null() {
                sys::cuStreamSynchronize(self.free_stream);
                sys::cuMemPoolTrimTo(self.pool, 0);
                sys::cuStreamDestroy_v2(self.free_stream);
                sys::cuModuleUnload(self.module);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// Memory on the GPU.
pub struct Buffer {
    context: Arc<Context>,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.address != 0 && self.context.enter().is_ok() {
            // SAFETY: the address came from `cuMemAllocAsync`, and is freed once.
            unsafe { sys::cuMemFreeAsync(self.address, self.context.free_stream) };
        }
        self.context.used_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
