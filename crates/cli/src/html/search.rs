//! The page of `search`.

use narrowcast_jobs::{Scheme, SearchGroup, SearchReport};
use serde::Serialize;
use serde_json::{Value, json};

use super::page;
use super::plot::{self, Mark, Tone};
use crate::render::search::{by_scheme, facts, most_sensitive, schemes_used};
use crate::render::size;
use crate::render::verify::figure;

/// The most layers that get a label above a map.
const LAYER_LABELS: usize = 16;
/// The map of sensitivity fades out over so many powers of ten below its largest figure.
const SHADED_DECADES: f64 = 2.0;

#[derive(Serialize)]
struct Cell {
    colour: String,
    label: String,
}

pub fn search(report: &SearchReport) -> String {
    let layers = report.groups.last().map_or(0, |last| last.layer as usize + 1);
    let interval = layers.div_ceil(LAYER_LABELS).max(1);
    let labels = (0..layers).map(|layer| if layer % interval == 0 { layer.to_string() } else { String::new() });
    let line = Vec::from_iter(report.curve.iter().map(|point| (point.weight_bytes, point.predicted_kl)));
    let chosen = Mark {
        bytes: report.weight_bytes,
        kl: report.predicted_kl,
        error: 0.0,
        label: format!("chosen: {}, KL {}", size(report.weight_bytes), figure(report.predicted_kl)),
        tone: Tone::Chosen,
    };
    let context = json!({
        "report": report,
        "facts": facts(report),
        "curve": plot::size_against_kl(&line, &[chosen]),
        "labels": Vec::from_iter(labels),
        "maps": [sensitivity_map(report, layers), scheme_map(report, layers)],
        "by_scheme": by_scheme(report),
        "most_sensitive": most_sensitive(report),
    });
    page::render(include_str!("search.html"), context)
}

fn sensitivity_map(report: &SearchReport, layers: usize) -> Value {
    let largest = report.groups.iter().map(|group| group.schemes[0].kl).fold(f64::MIN_POSITIVE, f64::max);
    let shade = |kl: f64| {
        let strength = (1.0 + (kl / largest).log10() / SHADED_DECADES).max(0.0);
        format!("color-mix(in srgb, var(--bad) {:.0}%, var(--tint))", 100.0 * strength)
    };
    let cell = |group: &SearchGroup| {
        let smallest = &group.schemes[0];
        let found = if group.tokens > 0 {
            format!("KL {} in {}", figure(smallest.kl), smallest.scheme)
        } else {
            "not measured".into()
        };
        Cell { colour: shade(smallest.kl), label: format!("layer {}: {found}", group.layer) }
    };
    let key = |decades: f64| largest / 10f64.powf(decades);
    let legend = [1.0, 0.75, 0.5, 0.25, 0.0]
        .map(|share| key(share * SHADED_DECADES))
        .map(|kl| Cell { colour: shade(kl), label: figure(kl) });
    json!({"title": "What each group adds to the KL in its smallest scheme", "rows": rows(report, layers, cell), "legend": legend})
}

fn scheme_map(report: &SearchReport, layers: usize) -> Value {
    let cell = |group: &SearchGroup| Cell {
        colour: colour_of(group.chosen.scheme).to_owned(),
        label: format!("layer {}: {}, KL {}", group.layer, group.chosen.scheme, figure(group.chosen.kl)),
    };
    let legend = schemes_used(report)
        .into_iter()
        .map(|scheme| Cell { colour: colour_of(scheme).to_owned(), label: scheme.to_string() });
    json!({"title": "The scheme that each group gets", "rows": rows(report, layers, cell), "legend": Vec::from_iter(legend)})
}

/// From Okabe and Ito's palette, which most colour-blind readers can tell apart.
fn colour_of(scheme: Scheme) -> &'static str {
    match scheme {
        Scheme::Mxfp4 => "#e69f00",
        Scheme::Int4 => "#cc79a7",
        Scheme::Nvfp4 => "#56b4e9",
        Scheme::Fp8Block => "#0072b2",
        Scheme::Fp8Channel => "#009e73",
        _ => "#7a8394",
    }
}

/// A row for each kind of group, with a cell for each layer that has one.
fn rows(report: &SearchReport, layers: usize, cell: impl Fn(&SearchGroup) -> Cell) -> Vec<Value> {
    let mut rows: Vec<(&[String], Vec<Option<Cell>>)> = Vec::new();
    for group in &report.groups {
        let place = rows.iter().position(|(roles, _)| *roles == group.roles).unwrap_or_else(|| {
            rows.push((&group.roles, (0..layers).map(|_| None).collect()));
            rows.len() - 1
        });
        rows[place].1[group.layer as usize] = Some(cell(group));
    }
    rows.into_iter().map(|(roles, cells)| json!({"roles": roles.join(", "), "cells": cells})).collect()
}
