//! Lets one thread end a job that runs on others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::Error;

/// How often a pause looks for a request.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A request to stop a job, which its clones share. The job ends at its next read, and a rerun continues it.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// Asks the job to stop. It returns at once.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether that has been asked.
    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Fails once it has.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Error> {
        if self.is_requested() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Sleeps, unless it is cut short.
    #[doc(hidden)]
    pub fn pause(&self, duration: Duration) {
        let started = Instant::now();
        while !self.is_requested() && started.elapsed() < duration {
            std::thread::sleep(POLL_INTERVAL.min(duration.saturating_sub(started.elapsed())));
        }
    }
}
