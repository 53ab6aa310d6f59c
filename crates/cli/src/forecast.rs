//! The time that is left. Work comes in bursts, so nothing is forecast until a fair share of it has been timed.

use std::time::Duration;

/// A forecast needs this share of the work, and this long since work first showed: a download may have gone before.
const LEAST_SHARE: f64 = 0.01;
const LEAST_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Forecast {
    first_progress: Option<Duration>,
    layer: Option<u64>,
    /// When the job should end, counted from its start.
    end: Option<Duration>,
}

impl Forecast {
    /// A calibration gives its `layer`. Its work shows late in each, so only whole layers are timed.
    pub fn observe(&mut self, elapsed: Duration, done: u64, total: u64, layer: Option<u64>) {
        let earlier_layer = self.layer;
        self.layer = self.layer.max(layer);
        if done == 0 {
            return;
        }
        let share = done as f64 / total.max(done) as f64;
        let first_progress = *self.first_progress.get_or_insert(elapsed);
        let is_fair = match layer {
            Some(_) => earlier_layer.is_some() && layer > earlier_layer,
            None => share >= LEAST_SHARE && elapsed >= first_progress + LEAST_TIME,
        };
        if is_fair {
            self.end = Duration::try_from_secs_f64(elapsed.as_secs_f64() / share).ok();
        }
    }

    pub fn left(&self, elapsed: Duration) -> Option<Duration> {
        self.end?.checked_sub(elapsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first forecast from reports of the second, the work done of 1,000, and the layer.
    fn first_forecast(reports: &[(u64, u64, Option<u64>)]) -> Option<u64> {
        let mut forecast = Forecast::default();
        reports.iter().find_map(|&(second, done, layer)| {
            forecast.observe(Duration::from_secs(second), done, 1000, layer);
            Some(forecast.left(Duration::from_secs(second))?.as_secs())
        })
    }

    #[test]
    fn a_calibration_is_forecast_from_whole_layers() {
        let reports = [(0, 0, Some(0)), (40, 1, Some(0)), (59, 120, Some(0)), (60, 125, Some(1))];
        assert_eq!(first_forecast(&reports), Some(7 * 60));
    }

    #[test]
    fn the_wait_for_the_first_download_is_not_taken_for_the_pace() {
        assert_eq!(first_forecast(&[(0, 0, None), (60, 10, None), (65, 250, None)]), Some(3 * 65));
    }
}
