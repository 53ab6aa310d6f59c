//! A bar on a terminal, and an occasional line in a batch job's log.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use narrowcast_jobs::{BatchStage, Progress};

use crate::Update;
use crate::forecast::Forecast;
use crate::render::{printable, size};

const BYTES_TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  {prefix}";
const STEPS_TEMPLATE: &str = "{spinner} {msg:9} {wide_bar} {percent}%  {prefix}";
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

pub struct Bar {
    bar: ProgressBar,
    forecast: Mutex<Forecast>,
    /// When the last line was logged. It is `None` on a terminal and with `--quiet`, where none is.
    last_log: Option<Mutex<Instant>>,
}

impl Bar {
    /// Shows a bar until `work` is over.
    pub fn during<T>(quiet: bool, work: impl FnOnce(&Self) -> T) -> T {
        let target = if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let bar = ProgressBar::with_draw_target(None, target).with_message("reading and checking");
        bar.set_style(ProgressStyle::with_template("{spinner} {msg}").expect("a valid template"));
        bar.enable_steady_tick(REDRAW_INTERVAL);
        let logs_lines = !quiet && !io::stderr().is_terminal();
        let shown = Self { bar, forecast: Mutex::default(), last_log: logs_lines.then(|| Mutex::new(Instant::now())) };
        let result = work(&shown);
        shown.bar.finish_and_clear();
        result
    }

    pub fn show(&self, update: Update) {
        match update {
            Update::Bytes(progress) => self.show_bytes(progress),
            Update::Stage(stage) => {
                // A server's requests are counted before the source's steps.
                if self.bar.length() != Some(stage.total) || stage.done < self.bar.position() {
                    self.bar.unset_length();
                }
                self.show_steps(stage.name, stage.done, stage.total, None);
            }
            Update::Job(stage) => self.show_job(stage),
        }
    }

    fn show_bytes(&self, progress: Progress) {
        if progress.layers > 0 {
            let name = format!("layer {} of {}", progress.layers.min(progress.layer + 1), progress.layers);
            return self.show_steps(name, progress.done_bytes, progress.total_bytes, Some(progress.layer));
        }
        if self.begin(progress.total_bytes, BYTES_TEMPLATE) {
            self.bar.set_message(match progress.download_bytes {
                0 => "converting".to_owned(),
                bytes => format!("converting while {} download", size(bytes)),
            });
        }
        self.advance(progress.done_bytes, None, || {
            let rate = size(self.bar.per_sec() as u64);
            format!("converted {} of {}, {rate}/s", size(progress.done_bytes), size(progress.total_bytes))
        });
    }

    fn show_job(&self, stage: BatchStage) {
        let name = printable(&format!("{}: {}", stage.job, stage.step));
        if self.bar.message() != name {
            self.bar.unset_length();
        }
        self.show_steps(name, stage.done, stage.total, None);
    }

    fn show_steps(&self, name: String, done: u64, total: u64, layer: Option<u64>) {
        self.begin(total, STEPS_TEMPLATE);
        self.bar.set_message(name.clone());
        self.advance(done, layer, || format!("{name}, {}% done", 100 * done / total.max(1)));
    }

    /// Turns the spinner into a bar at the first report, and says whether this is the first.
    fn begin(&self, total: u64, template: &str) -> bool {
        let is_first = self.bar.length().is_none();
        if is_first {
            self.bar.set_length(total);
            self.bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
            self.bar.reset();
            *self.forecast.lock().expect("nothing panics under this lock") = Forecast::default();
        }
        is_first
    }

    fn advance(&self, done: u64, layer: Option<u64>, line: impl FnOnce() -> String) {
        self.bar.set_position(done.max(self.bar.position()));
        let left = {
            let mut forecast = self.forecast.lock().expect("nothing panics under this lock");
            forecast.observe(self.bar.elapsed(), self.bar.position(), self.bar.length().unwrap_or(0), layer);
            forecast.left(self.bar.elapsed()).map(|left| format!("{} left", HumanDuration(left)))
        };
        if self.bar.prefix() != left.as_deref().unwrap_or_default() {
            self.bar.set_prefix(left.clone().unwrap_or_default());
        }
        let Some(last_log) = &self.last_log else { return };
        if let Ok(mut last_log) = last_log.lock()
            && last_log.elapsed() >= LOG_INTERVAL
        {
            *last_log = Instant::now();
            writeln!(io::stderr(), "{}{}", line(), left.map(|left| format!(", {left}")).unwrap_or_default()).ok();
        }
    }
}
