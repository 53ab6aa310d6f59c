//! The calls that queue work on a stream and wait for it.
//!
//! cudarc makes and frees the objects, but these calls go around it. It takes a status as an enum, and can then mistake
//! a code that it does not know for success. Here that would let work that never ran pass as done.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaStream};

use super::Result;
use super::loading::{self, Driver};
use super::status::{DriverResult, driver_error};

/// Its context must be current on the calling thread.
#[derive(Clone)]
pub(super) struct Stream {
    pub cuda: Arc<CudaStream>,
    driver: &'static Driver,
}

/// A point in a stream.
pub(super) type Event = Arc<CudaEvent>;

fn check(status: c_int, what: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(driver_error(status, what)) }
}

impl Stream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let driver = loading::driver().expect("a context needs the driver");
        Ok(Self { cuda: context.new_stream().during("making a stream")?, driver })
    }

    /// # Safety
    /// The kernel has one parameter, of at most so many words.
    pub unsafe fn launch(
        &self,
        kernel: &CudaFunction,
        name: &str,
        [blocks, threads]: [u32; 2],
        words: &mut [u64],
    ) -> Result<()> {
        let mut parameters = [words.as_mut_ptr().cast()];
        let launch = self.driver.cuLaunchKernel;
        // SAFETY: the driver copies the parameter before it returns.
        let status = unsafe {
            launch(
                kernel.cu_function(),
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.cuda.cu_stream(),
                parameters.as_mut_ptr(),
                null_mut(),
            )
        };
        check(status, name)
    }

    pub fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: it writes device memory alone.
        check(unsafe { (self.driver.cuMemsetD8Async)(address, 0, bytes, self.cuda.cu_stream()) }, "clearing a matrix")
    }

    /// # Safety
    /// The host's bytes stay allocated and unchanged until the copy has run.
    pub unsafe fn copy_to_device(&self, to: u64, from: *const [u8]) -> Result<()> {
        // SAFETY: that is the caller's promise.
        check(
            unsafe { (self.driver.cuMemcpyHtoDAsync_v2)(to, from.cast(), from.len(), self.cuda.cu_stream()) },
            "an upload",
        )
    }

    /// # Safety
    /// The host's bytes stay allocated and unused until the copy has run.
    pub unsafe fn copy_to_host(&self, to: *mut [u8], from: u64) -> Result<()> {
        // SAFETY: that is the caller's promise.
        check(
            unsafe { (self.driver.cuMemcpyDtoHAsync_v2)(to.cast(), from, to.len(), self.cuda.cu_stream()) },
            "a download",
        )
    }

    /// The point after all its work so far.
    pub fn record(&self) -> Result<Event> {
        let event = self.cuda.context().new_event(None).during("making an event")?;
        // SAFETY: both handles are live.
        check(unsafe { (self.driver.cuEventRecord)(event.cu_event(), self.cuda.cu_stream()) }, "recording an event")?;
        Ok(Arc::new(event))
    }

    /// Holds its later work until an event, if there is one. The host goes on.
    pub fn wait_for(&self, event: Option<&Event>) -> Result<()> {
        let Some(event) = event else { return Ok(()) };
        // SAFETY: both handles are live.
        check(
            unsafe { (self.driver.cuStreamWaitEvent)(self.cuda.cu_stream(), event.cu_event(), 0) },
            "ordering its streams",
        )
    }

    /// Holds the host until one of its events.
    pub fn finish_up_to(&self, event: &Event) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { (self.driver.cuEventSynchronize)(event.cu_event()) }, "a kernel")
    }

    /// Holds the host until all its work is done.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { (self.driver.cuStreamSynchronize)(self.cuda.cu_stream()) }, "a kernel")
    }
}
