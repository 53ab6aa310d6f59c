//! The geometry of a bar chart, in percent of its area. `page.html` draws it.

use serde::Serialize;

/// The axis is divided into at most this many steps.
const MAX_STEPS: f64 = 5.0;

pub struct PlotBar {
    pub value: f64,
    /// Shown under it, a word on each line.
    pub label: Option<String>,
    /// Shown on hover.
    pub title: String,
    /// Whether it is drawn in red.
    pub marked: bool,
}

#[derive(Serialize)]
pub struct Plot {
    /// The width of one bar.
    width: f64,
    bars: Vec<PlacedBar>,
    /// The height and the label of each grid line.
    lines: Vec<(f64, String)>,
}

#[derive(Serialize)]
struct PlacedBar {
    left: f64,
    height: f64,
    label: Option<String>,
    title: String,
    marked: bool,
}

/// `unit` follows each number on the axis. A value that is not finite fills the height.
pub fn bars(bars: Vec<PlotBar>, unit: &str) -> Plot {
    let largest = bars
        .iter()
        .map(|bar| bar.value)
        .filter(|value| value.is_finite() && *value > 0.0)
        .reduce(f64::max)
        .unwrap_or(1.0);
    let step = round_step(largest);
    let steps = (largest / step).ceil();
    let width = 100.0 / bars.len() as f64;
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let mut lines = Vec::new();
    for index in (0..=steps as u8).map(f64::from) {
        lines.push((100.0 * index / steps, format!("{:.decimals$}{unit}", index * step)));
    }
    let mut placed = Vec::new();
    for (index, PlotBar { value, label, title, marked }) in bars.into_iter().enumerate() {
        let height = (100.0 * value / (steps * step)).min(100.0);
        placed.push(PlacedBar { left: index as f64 * width, height, label, title, marked });
    }
    Plot { width, lines, bars: placed }
}

/// The smallest step of 1, 2 or 5 times a power of ten that reaches `largest` within [`MAX_STEPS`].
fn round_step(largest: f64) -> f64 {
    let exponent = (largest / MAX_STEPS).log10().floor();
    let candidates = [1.0, 2.0, 5.0, 10.0].map(|digit| digit * 10f64.powf(exponent));
    candidates.into_iter().find(|step| MAX_STEPS * step >= largest).unwrap_or(largest)
}
