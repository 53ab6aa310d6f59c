//! The report of `search`. Its page shares the tables.

use narrowcast_jobs::{Scheme, SearchGroup, SearchReport};

use super::table::{Column, Table};
use super::text::{count, device, paragraphs, size};
use super::verify::{describe_text, figure};

/// The text is a summary, and `--json` has every group.
const LISTED_GROUPS: usize = 8;
const LISTED_SIZES: usize = 6;

pub fn search(report: &SearchReport) -> String {
    paragraphs([
        Some(format!(
            "Wrote {} for {} in {:.1} s\n  {}",
            report.output,
            report.source,
            report.seconds,
            facts(report).join("\n  ")
        )),
        Some(format!("The recipe\n{}", by_scheme(report).to_text())),
        Some(format!("The most sensitive groups\n{}", most_sensitive(report).to_text())),
        Some(format!("Other sizes, which these measurements answer at once\n{}", other_sizes(report).to_text())),
    ])
}

pub fn facts(report: &SearchReport) -> Vec<String> {
    let budget = report.budget_bytes.map(|bytes| format!(" of the {} allowed", size(bytes))).unwrap_or_default();
    let mut facts = vec![
        format!("size: {}{budget}", size(report.weight_bytes)),
        format!("predicted mean KL: {}, for the weights alone under plain rounding", figure(report.predicted_kl)),
    ];
    if let Some(setup) = &report.setup {
        facts.push(format!("on {} x {}: the cache holds {:.1} requests", setup.gpus, setup.gpu, setup.requests));
        facts.extend(setup.command.iter().map(|command| format!("serve it with: {command}")));
    }
    facts.push(format!("text: {}", describe_text(&report.text)));
    facts.push(match &report.device {
        Some(ran) => format!("measurements: made {}, and saved in {}", device(ran), report.measurements),
        None => format!("measurements: taken from {}", report.measurements),
    });
    facts
}

/// Those that the recipe uses, from the smallest on.
pub fn schemes_used(report: &SearchReport) -> Vec<Scheme> {
    let is_used = |scheme: &Scheme| report.groups.iter().any(|group| group.chosen.scheme == *scheme);
    Scheme::by_size(false).into_iter().rev().filter(is_used).collect()
}

pub fn by_scheme(report: &SearchReport) -> Table {
    let row = |scheme: Scheme| {
        let chosen = || report.groups.iter().map(|group| &group.chosen).filter(move |chosen| chosen.scheme == scheme);
        [
            scheme.to_string(),
            count(chosen().count() as u64, "group"),
            size(chosen().map(|chosen| chosen.bytes).sum()),
            figure(chosen().map(|chosen| chosen.kl).sum()),
        ]
    };
    let in_groups: u64 = report.groups.iter().map(|group| group.chosen.bytes).sum();
    let rest = [
        "as they are".to_owned(),
        "embedding, head, norms".to_owned(),
        size(report.weight_bytes - in_groups),
        figure(0.0),
    ];
    let columns =
        [Column::left("scheme"), Column::left("tensors"), Column::right("size"), Column::right("adds to the KL")];
    Table::new(columns, schemes_used(report).into_iter().map(row).chain([rest]))
}

pub fn most_sensitive(report: &SearchReport) -> Table {
    let mut groups = Vec::from_iter(&report.groups);
    groups.sort_by(|left, right| right.schemes[0].kl.total_cmp(&left.schemes[0].kl));
    let in_scheme = |loss: &narrowcast_jobs::SchemeLoss| format!("{} in {}", figure(loss.kl), loss.scheme);
    let row = |group: &SearchGroup| {
        [group.layer.to_string(), group.roles.join(", "), in_scheme(&group.schemes[0]), in_scheme(&group.chosen)]
    };
    let columns = [
        Column::right("layer"),
        Column::left("roles"),
        Column::left("KL at its smallest"),
        Column::left("KL in the recipe"),
    ];
    Table::new(columns, groups.into_iter().take(LISTED_GROUPS).map(row))
}

/// Some points of the curve, about equally far apart in size.
fn other_sizes(report: &SearchReport) -> Table {
    let smallest = report.curve[0].weight_bytes;
    let span = report.curve[report.curve.len() - 1].weight_bytes - smallest;
    let place_of = |step: usize| {
        let bytes = smallest + span * step as u64 / (LISTED_SIZES - 1) as u64;
        report.curve.partition_point(|point| point.weight_bytes <= bytes) - 1
    };
    let mut places = Vec::from_iter((0..LISTED_SIZES).map(place_of));
    places.dedup();
    let row = |place: usize| [size(report.curve[place].weight_bytes), figure(report.curve[place].predicted_kl)];
    Table::new([Column::right("size"), Column::right("predicted KL")], places.into_iter().map(row))
}
