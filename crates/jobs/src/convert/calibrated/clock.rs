//! Divides a GPU's time and activity among the phases of a calibration.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use narrowcast_calibrate::Phase;
use narrowcast_cuda::{Activity, Gpu};

/// It waits for the GPU between phases, which only a benchmark should pay for.
#[derive(Debug, Default)]
pub(crate) struct PhaseClock(Mutex<Readings>);

#[derive(Debug, Default)]
struct Readings {
    /// The phase in progress, with the time and the GPU's activity at its start.
    current: Option<(Phase, Instant, Activity)>,
    totals: BTreeMap<Phase, (f64, Activity)>,
}

impl PhaseClock {
    /// Ends the phase in progress, and starts the next if there is one.
    pub fn switch(&self, gpu: &Gpu, next: Option<Phase>) {
        // A GPU that has failed fails its next operation too, which reports it.
        let Ok(activity) = gpu.finish() else { return };
        let mut readings = self.readings();
        if let Some((phase, started, earlier)) = readings.current {
            let (seconds, total) = readings.totals.entry(phase).or_default();
            *seconds += started.elapsed().as_secs_f64();
            *total += activity - earlier;
        }
        readings.current = next.map(|phase| (phase, Instant::now(), activity));
    }

    /// Each phase's seconds and activity.
    pub fn totals(&self) -> BTreeMap<Phase, (f64, Activity)> {
        self.readings().totals.clone()
    }

    fn readings(&self) -> MutexGuard<'_, Readings> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
