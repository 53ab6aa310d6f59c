//! A bar on a terminal, and an occasional line in a batch job's log.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use narrowcast_api::Progress;

use crate::render::size;

const TEMPLATE: &str = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  {eta} left";
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct Bar {
    bar: ProgressBar,
    /// When the last line was logged, if lines are.
    logged: Option<Mutex<Instant>>,
}

impl Bar {
    pub fn new(quiet: bool) -> Self {
        let target = if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let bar =
            ProgressBar::with_draw_target(None, target).with_message("reading headers and checking the output folder");
        bar.set_style(ProgressStyle::with_template("{spinner} {msg}").expect("a valid template"));
        bar.enable_steady_tick(Duration::from_millis(200));
        Self { bar, logged: (!quiet && !io::stderr().is_terminal()).then(|| Mutex::new(Instant::now())) }
    }

    pub fn show(&self, progress: Progress) {
        let bar = &self.bar;
        if bar.length().is_none() {
            bar.set_length(progress.total_bytes);
            bar.set_style(ProgressStyle::with_template(TEMPLATE).expect("a valid template"));
            bar.set_message(match progress.download_bytes {
                0 => "converting".to_owned(),
                bytes => format!("converting while {} download", size(bytes)),
            });
            bar.reset();
        }
        bar.set_position(progress.done_bytes.max(bar.position()));
        let due = self
            .logged
            .as_ref()
            .and_then(|logged| logged.lock().ok())
            .filter(|logged| logged.elapsed() >= LOG_INTERVAL);
        if let Some(mut logged) = due {
            *logged = Instant::now();
            let [done, total, rate] = [progress.done_bytes, progress.total_bytes, bar.per_sec() as u64].map(size);
            writeln!(io::stderr(), "converted {done} of {total}, {rate}/s, {} left", HumanDuration(bar.eta())).ok();
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
