//! Charts, as SVG for a page.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::render::size;

/// An error bar reaches so many standard errors to each side, which covers about 95%.
pub const STANDARD_ERRORS: f64 = 2.0;
/// The size at which a chart is drawn. The page scales it.
const WIDTH: u32 = 480;
const HEIGHT: u32 = 230;
const FONT_SIZE: u32 = 15;
const LINE_HEIGHT: u32 = 22;
const AXIS_LABELS: usize = 5;
/// The share of its place that a bar leaves free on each side.
const GAP: f64 = 0.08;
/// Colours that read on a light page and on a dark one.
const INK: RGBColor = RGBColor(0x7a, 0x83, 0x94);

/// How a bar is coloured.
#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Plain,
    Failed,
    Chosen,
}

pub struct Bar {
    pub value: f64,
    pub label: Option<String>,
    pub tone: Tone,
}

/// A labelled point on a chart of size against divergence.
pub struct Mark {
    pub bytes: u64,
    pub kl: f64,
    /// How far its error bar reaches to each side.
    pub error: f64,
    pub label: String,
    pub tone: Tone,
}

impl Tone {
    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Plain }
    }

    fn colour(self) -> RGBColor {
        match self {
            Self::Plain => RGBColor(0x4f, 0x82, 0xd6),
            Self::Failed => RGBColor(0xd6, 0x4f, 0x4f),
            Self::Chosen => RGBColor(0x2e, 0xa0, 0x5a),
        }
    }
}

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// Upright bars with their labels below. `unit` follows each number on the axis. A value that is not finite fills the
/// height.
pub fn columns(bars: &[Bar], unit: &str) -> String {
    draw((WIDTH, HEIGHT), |area| {
        let top = axis_end(bars);
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .y_label_area_size(64)
            .x_label_area_size(2 * LINE_HEIGHT)
            .build_cartesian_2d(0.0..bars.len() as f64, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .disable_x_axis()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.3))
            .axis_style(TRANSPARENT)
            .label_style(font())
            .y_labels(AXIS_LABELS)
            .y_label_formatter(&|value| format!("{}{unit}", *value as f32))
            .draw()?;
        for (place, bar) in (0..).map(f64::from).zip(bars) {
            let corners = [(place + GAP, 0.0), (place + 1.0 - GAP, bar.value.min(top))];
            chart.draw_series([Rectangle::new(corners, bar.tone.colour().filled())])?;
            let (x, y) = chart.backend_coord(&(place + 0.5, 0.0));
            for (line, word) in (0..).zip(bar.label.iter().flat_map(|label| label.split(' '))) {
                let style = font().pos(Pos::new(HPos::Center, VPos::Top));
                area.draw_text(word, &style, (x, y + 6 + line * FONT_SIZE as i32))?;
            }
        }
        Ok(())
    })
}

/// Bars one below the other, each under its label, for labels that are too long to stand side by side.
pub fn rows(bars: &[Bar]) -> String {
    let height = 2 * LINE_HEIGHT * bars.len() as u32;
    draw((2 * WIDTH, height), |area| {
        let end = axis_end(bars);
        let mut chart = ChartBuilder::on(area).build_cartesian_2d(0.0..end, bars.len() as f64..0.0)?;
        for (place, bar) in (0..).map(f64::from).zip(bars) {
            let corners = [(0.0, place + 0.5), (bar.value.min(end), place + 1.0 - 2.0 * GAP)];
            chart.draw_series([Rectangle::new(corners, bar.tone.colour().filled())])?;
            let colour = if bar.tone == Tone::Chosen { bar.tone.colour() } else { INK };
            let label = Text::new(bar.label.clone().unwrap_or_default(), (0.0, place + GAP), font().color(&colour));
            chart.draw_series([label])?;
        }
        Ok(())
    })
}

/// A line through some sizes and their divergences, and marks. The divergence starts at zero.
pub fn size_against_kl(line: &[(u64, f64)], marks: &[Mark]) -> String {
    const MARK_RADIUS: u32 = 5;
    let points = || line.iter().copied().chain(marks.iter().map(|mark| (mark.bytes, mark.kl + mark.error)));
    let smallest = points().map(|(bytes, _)| bytes).min().unwrap_or(0) as f64;
    let largest = points().map(|(bytes, _)| bytes).max().unwrap_or(0) as f64;
    let margin = GAP * (largest - smallest).max(GAP * largest).max(1.0);
    let top = (1.0 + GAP) * points().map(|(_, kl)| kl).filter(|kl| kl.is_normal()).reduce(f64::max).unwrap_or(1.0);
    draw((2 * WIDTH, 3 * HEIGHT / 2), |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(8)
            .y_label_area_size(64)
            .x_label_area_size(LINE_HEIGHT + 8)
            .build_cartesian_2d(smallest - margin..largest + margin, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.3))
            .axis_style(TRANSPARENT)
            .label_style(font())
            .x_labels(2 * AXIS_LABELS)
            .y_labels(2 * AXIS_LABELS)
            .x_label_formatter(&|bytes| size(*bytes as u64))
            .y_label_formatter(&|kl| (*kl as f32).to_string())
            .draw()?;
        let path = Vec::from_iter(line.iter().map(|&(bytes, kl)| (bytes as f64, kl)));
        chart.draw_series([PathElement::new(path, Tone::Plain.colour().stroke_width(2))])?;
        for Mark { bytes, kl, error, label, tone } in marks {
            let place = *bytes as f64;
            let colour = tone.colour();
            let error_bar = vec![(place, (kl - error).max(0.0)), (place, kl + error)];
            chart.draw_series([PathElement::new(error_bar, colour.stroke_width(2))])?;
            chart.draw_series([Circle::new((place, *kl), MARK_RADIUS, colour.filled())])?;
            // A label points toward the middle, so that it stays on the chart.
            let is_left = place <= smallest.midpoint(largest);
            let (x, y) = chart.backend_coord(&(place, *kl));
            let gap = 2 * MARK_RADIUS as i32;
            let style =
                font().color(&colour).pos(Pos::new(if is_left { HPos::Left } else { HPos::Right }, VPos::Bottom));
            area.draw_text(label, &style, (if is_left { x + gap } else { x - gap }, y - 2))?;
        }
        Ok(())
    })
}

fn draw(size: (u32, u32), contents: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Drawn) -> String {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    contents(&area).and_then(|()| area.present()).expect("drawing into a string does not fail");
    drop(area);
    svg
}

fn font() -> TextStyle<'static> {
    ("sans-serif", FONT_SIZE).into_font().color(&INK)
}

/// A little past the longest bar.
fn axis_end(bars: &[Bar]) -> f64 {
    let lengths = bars.iter().map(|bar| bar.value).filter(|value| value.is_normal() && *value > 0.0);
    1.05 * lengths.reduce(f64::max).unwrap_or(1.0)
}
