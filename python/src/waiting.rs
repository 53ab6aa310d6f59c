//! Waits for a job without the GIL. Python handles signals, and expects callbacks, on the thread that called.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use narrowcast_cli::{Finished, Invocation, Update};
use narrowcast_jobs::{Error, Stop};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// How often signals are looked for, and how often one stage is reported.
const INTERVAL: Duration = Duration::from_millis(100);
/// What a process's main thread has, on which the command line runs its jobs.
const STACK_BYTES: usize = 8 << 20;
const UNPOISONED: &str = "nothing panics under this lock";

/// The arguments of the progress function.
struct Progress {
    job: Option<String>,
    stage: String,
    done: u64,
    total: u64,
}

/// The job waits until `_handled` is dropped, so that a progress function that raises stops it there.
struct Message {
    progress: Progress,
    _handled: Sender<()>,
}

/// The outer error is a signal handler's or the progress function's. The job has then stopped and freed its folder,
/// unless a second signal has cut the wait short.
pub fn run(
    py: Python<'_>,
    invocation: Invocation,
    callback: Option<Bound<'_, PyAny>>,
) -> PyResult<Result<Finished, Error>> {
    let stop = Stop::default();
    let (sender, messages) = mpsc::channel();
    let reporter = Reporter { sender, is_wanted: callback.is_some(), last: Mutex::default() };
    // rayon's global threads would be missing in a child that is forked later.
    let threads = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build();
    let threads = threads.map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    let job_stop = stop.clone();
    let job = thread::Builder::new()
        .spawn(move || threads.install(|| invocation.run(&job_stop, &|update| reporter.report(update))))?;

    let messages = Mutex::new(messages);
    if let Err(exception) = relay(py, &messages, callback.as_ref(), &stop) {
        relay(py, &messages, None, &stop)?;
        return Err(exception);
    }
    Ok(py.detach(|| job.join()).unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Passes progress on until the job has ended. An exception asks it to stop.
fn relay(
    py: Python<'_>,
    messages: &Mutex<Receiver<Message>>,
    callback: Option<&Bound<'_, PyAny>>,
    stop: &Stop,
) -> PyResult<()> {
    loop {
        let received = py.detach(|| messages.lock().expect(UNPOISONED).recv_timeout(INTERVAL));
        let called = match (&received, callback) {
            (Err(RecvTimeoutError::Disconnected), _) => return Ok(()),
            (Ok(Message { progress, .. }), Some(callback)) => {
                callback.call1((&progress.stage, progress.done, progress.total, &progress.job)).map(drop)
            }
            _ => Ok(()),
        };
        called.and_then(|()| py.check_signals()).inspect_err(|_| stop.request())?;
    }
}

/// The job's end of the channel. It is dropped when the job ends.
struct Reporter {
    sender: Sender<Message>,
    is_wanted: bool,
    last: Mutex<Option<LastReport>>,
}

struct LastReport {
    job: Option<String>,
    stage: String,
    done: u64,
    time: Instant,
}

impl Reporter {
    /// The start and the end of a stage always get through.
    fn report(&self, update: Update) {
        if !self.is_wanted {
            return;
        }
        let progress = Progress::from(update);
        let mut last = self.last.lock().expect(UNPOISONED);
        if let Some(last) = last.as_ref().filter(|last| last.job == progress.job && last.stage == progress.stage) {
            let is_due = last.time.elapsed() >= INTERVAL || progress.done == progress.total;
            // Threads may report out of order.
            if !is_due || progress.done <= last.done {
                return;
            }
        }
        let Progress { job, stage, done, .. } = &progress;
        let mut report = LastReport { job: job.clone(), stage: stage.clone(), done: *done, time: Instant::now() };
        let (handled, until_handled) = mpsc::channel();
        self.sender.send(Message { progress, _handled: handled }).ok();
        until_handled.recv().ok();
        report.time = Instant::now();
        *last = Some(report);
    }
}

impl From<Update> for Progress {
    fn from(update: Update) -> Self {
        match update {
            Update::Bytes(bytes) => {
                let stage = match bytes.layers {
                    0 => "converting".to_owned(),
                    layers => format!("layer {}", bytes.layer.min(layers - 1)),
                };
                Self { job: None, stage, done: bytes.done_bytes, total: bytes.total_bytes }
            }
            Update::Stage(stage) => Self { job: None, stage: stage.name, done: stage.done, total: stage.total },
            Update::Job(step) => {
                Self { job: Some(step.job), stage: step.step.to_owned(), done: step.done, total: step.total }
            }
        }
    }
}
