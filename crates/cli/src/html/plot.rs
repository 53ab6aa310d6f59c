//! The geometry of a bar chart, in percent of its area. `page.html` draws it.

use serde::Serialize;

pub struct PlotBar {
    pub value: f64,
    /// Shown under it, a word on each line.
    pub label: Option<String>,
    /// Shown on hover.
    pub title: String,
    pub marked: bool,
}

#[derive(Serialize)]
pub struct Plot {
    width: f64,
    bars: Vec<Placed>,
    /// The height and the label of each grid line.
    lines: Vec<(f64, String)>,
}

#[derive(Serialize)]
struct Placed {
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
    let exponent = (largest / 5.0).log10().floor();
    let step = [1.0, 2.0, 5.0, 10.0]
        .map(|digit| digit * 10f64.powf(exponent))
        .into_iter()
        .find(|step| 5.0 * step >= largest)
        .unwrap_or(largest);
    let steps = (largest / step).ceil();
    let width = 100.0 / bars.len() as f64;
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let line = |index: u8| (100.0 * f64::from(index) / steps, format!("{:.decimals$}{unit}", f64::from(index) * step));
    let place = |(index, PlotBar { value, label, title, marked }): (usize, PlotBar)| Placed {
        left: index as f64 * width,
        height: (100.0 * value / (steps * step)).min(100.0),
        label,
        title,
        marked,
    };
    Plot {
        width,
        lines: (0..=steps as u8).map(line).collect(),
        bars: bars.into_iter().enumerate().map(place).collect(),
    }
}
