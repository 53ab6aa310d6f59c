//! A capacity report's lines and tables, which its page shares.

use indicatif::HumanCount;
use narrowcast_jobs::{CapacityReport, KvDtype, Setup, Status};
use serde::Serialize;

use super::table::{Column, Table};
use super::text::{count, paragraphs, section, size};

#[derive(Serialize)]
pub struct TitledTable {
    title: String,
    table: Table,
    /// Whether a page numbers its rows, so that a chart can refer to them.
    is_numbered: bool,
}

/// What is known of one setup.
#[derive(Serialize)]
pub struct SetupSummary {
    title: String,
    fits: bool,
    facts: Vec<SetupFact>,
}

#[derive(Serialize)]
struct SetupFact {
    name: &'static str,
    value: String,
    is_command: bool,
}

impl SetupFact {
    fn prose(name: &'static str, value: String) -> Self {
        Self { name, value, is_command: false }
    }
}

pub fn capacity(report: &CapacityReport) -> String {
    let mut parts = vec![Some(format!("{}\n  {}", report.model, summary(report)))];
    for TitledTable { title, table, .. } in tables(report) {
        parts.push(Some(format!("{title}\n{}", table.to_text())));
    }
    parts.push(section("Notes", notes(report)));
    for setup in setups(report) {
        let lines = setup.facts.iter().map(|fact| format!("{:11}{}", fact.name, fact.value));
        parts.push(section(&setup.title, lines));
    }
    paragraphs(parts)
}

pub fn summary(report: &CapacityReport) -> String {
    let scheme = report.scheme.map_or("as stored".to_owned(), |scheme| format!("as {scheme}"));
    let total = parameters(report.total_params);
    let active = parameters(report.active_params);
    format!("{total} parameters, {active} active; {} {scheme}", size(report.weight_bytes))
}

fn parameters(count: u64) -> String {
    match count {
        1_000_000_000.. => format!("{:.2}B", count as f64 / 1e9),
        1_000_000.. => format!("{:.1}M", count as f64 / 1e6),
        _ => HumanCount(count).to_string(),
    }
}

pub fn split(setup: &Setup) -> String {
    let mut text = format!("tp {}", setup.tp);
    for (name, ways) in [("ep", setup.ep), ("dp", setup.dp), ("pp", setup.pp)] {
        if ways > 1 {
            text += &format!(" {name} {ways}");
        }
    }
    text
}

pub fn verdict(setup: &Setup) -> &'static str {
    match setup.status {
        Status::Misreads => "ANSWERS WRONGLY",
        Status::Refused => "refused",
        _ if !setup.fits => "too small",
        Status::Loads => "fits",
        _ => "fits, with a caveat",
    }
}

/// The setup that was asked about, then the nearest that fits.
pub fn setups(report: &CapacityReport) -> Vec<SetupSummary> {
    let name = |setup: &Setup| format!("{} x {}, {}, in {}", setup.gpus, setup.gpu, split(setup), report.engine);
    let summarize =
        |title: String, setup: &Setup| SetupSummary { title, fits: setup.fits, facts: facts(report, setup) };
    let mut summaries = Vec::new();
    if let Some(setup) = &report.setup {
        summaries.push(summarize(format!("{}: {}", name(setup), verdict(setup)), setup));
    }
    if let Some(setup) = &report.nearest {
        summaries.push(summarize(format!("The nearest that fits: {}", name(setup)), setup));
    }
    summaries
}

fn facts(report: &CapacityReport, setup: &Setup) -> Vec<SetupFact> {
    let mut facts = vec![SetupFact::prose("verdict", setup.reason.clone())];
    if setup.status.is_usable() {
        let memory = format!(
            "{}, at a memory fraction of {}: {} of weights, {} of assumed overhead, {} of cache",
            size(setup.gpu_bytes),
            setup.memory_fraction,
            weights_on_rank(setup),
            size(setup.overhead_bytes),
            size(setup.kv_budget_bytes)
        );
        facts.push(SetupFact::prose("each GPU", memory));

        let dtype = if report.kv_dtype == KvDtype::Fp8 { "FP8" } else { "BF16" };
        let tokens = count(setup.kv_tokens, "token");
        let cache = format!("{tokens} in {dtype}: {:.2} requests of {}", setup.requests, HumanCount(report.context));
        facts.push(SetupFact::prose("cache", cache));
    }
    if let Some(bounds) = &setup.bounds {
        let rate = |tokens_per_second: f64| HumanCount(tokens_per_second as u64);
        let bandwidth = format!(
            "memory bandwidth allows at most {} tokens/s for one request, and {} for all",
            rate(bounds.one_request),
            rate(bounds.all_requests)
        );
        facts.push(SetupFact::prose("bounds", bandwidth));
        if let Some(all_to_all) = bounds.all_to_all {
            facts
                .push(SetupFact::prose("", format!("all-to-all traffic allows at most {} tokens/s", rate(all_to_all))));
        }
    }
    if let Some(command) = &setup.command
        && setup.fits
    {
        facts.push(SetupFact { name: "launch", value: command.clone(), is_command: true });
    }
    facts
}

pub fn notes(report: &CapacityReport) -> Vec<String> {
    let schemes = report.schemes.iter().filter(|scheme| !scheme.status.is_usable());
    let refusals = schemes.map(|scheme| {
        format!("{} does not serve {}: {}", report.engine, scheme.scheme, scheme.reason.as_deref().unwrap_or_default())
    });
    refusals.chain(report.assumptions.iter().cloned()).collect()
}

/// The tables that have any rows.
pub fn tables(report: &CapacityReport) -> Vec<TitledTable> {
    let mut tables = vec![weights_table(report), cache_table(report), splits_table(report), fewest_gpus_table(report)];
    tables.retain(|titled| !titled.table.rows.is_empty());
    tables
}

fn weights_table(report: &CapacityReport) -> TitledTable {
    let mut columns = vec![Column::left("role"), Column::right("parameters"), Column::right("active")];
    columns.extend(report.schemes.iter().map(|scheme| Column::right(&scheme.scheme.to_string())));

    let row = |name: String, total: u64, active: u64, bytes_by_scheme: &[Option<u64>]| {
        let mut cells = vec![name, parameters(total), parameters(active)];
        cells.extend(bytes_by_scheme.iter().map(|bytes| bytes.map_or("-".to_owned(), size)));
        cells
    };
    let mut rows = Vec::new();
    for group in &report.groups {
        let name = if group.counted { group.group.clone() } else { format!("{} (not counted)", group.group) };
        rows.push(row(name, group.params, group.active_params, &group.bytes));
    }
    let total_bytes: Vec<Option<u64>> = report.schemes.iter().map(|scheme| scheme.weight_bytes).collect();
    rows.push(row("all".to_owned(), report.total_params, report.active_params, &total_bytes));
    TitledTable { title: "Weights".into(), table: Table { columns, rows }, is_numbered: false }
}

fn cache_table(report: &CapacityReport) -> TitledTable {
    let columns = [
        Column::left("kind"),
        Column::right("layers"),
        Column::right("a token"),
        Column::right("in FP8"),
        Column::right("a request"),
        Column::right("in FP8"),
    ];
    let rows = report.caches.iter().map(|cache| {
        let kind = cache.window.map_or(cache.kind.clone(), |window| format!("{}, {window} tokens", cache.kind));
        let [token_bf16, token_fp8] = cache.bytes_per_token.map(size);
        let [request_bf16, request_fp8] = cache.bytes_per_request.map(size);
        [kind, cache.layers.to_string(), token_bf16, token_fp8, request_bf16, request_fp8]
    });
    let title = format!("KV cache, for a request of {} tokens", HumanCount(report.context));
    TitledTable { title, table: Table::new(columns, rows), is_numbered: false }
}

fn splits_table(report: &CapacityReport) -> TitledTable {
    let columns = [
        Column::left("split"),
        Column::right("weights on a rank"),
        Column::right("requests"),
        Column::prose("verdict"),
    ];
    let rows = report.splits.iter().enumerate().map(|(index, setup)| {
        let explanation = explain_split(setup, &report.splits[..index]);
        [split(setup), weights_on_rank(setup), requests(setup), explanation]
    });
    let gpus = report.setup.as_ref().map_or(0, |setup| setup.gpus);
    TitledTable {
        title: format!("Splits of {}", count(gpus, "GPU")),
        table: Table::new(columns, rows),
        is_numbered: true,
    }
}

/// The verdict with its reason, or with a pointer to an earlier row that has the same reason.
fn explain_split(setup: &Setup, earlier_rows: &[Setup]) -> String {
    let verdict = verdict(setup);
    if setup.status == Status::Loads {
        return verdict.to_owned();
    }
    match earlier_rows.iter().find(|earlier| earlier.reason == setup.reason) {
        Some(earlier) => format!("{verdict}, as {}", split(earlier)),
        None => format!("{verdict}: {}", setup.reason),
    }
}

fn fewest_gpus_table(report: &CapacityReport) -> TitledTable {
    let columns = [
        Column::left("GPU"),
        Column::right("count"),
        Column::left("split"),
        Column::right("weights on a rank"),
        Column::right("requests"),
    ];
    let rows = report.fewest.iter().map(|setup| {
        [setup.gpu.clone(), setup.gpus.to_string(), split(setup), weights_on_rank(setup), requests(setup)]
    });
    let title = format!("The fewest GPUs, in {}", report.engine);
    TitledTable { title, table: Table::new(columns, rows), is_numbered: false }
}

fn weights_on_rank(setup: &Setup) -> String {
    if setup.status.is_usable() { size(setup.rank_weight_bytes + setup.rank_widened_bytes) } else { "-".into() }
}

fn requests(setup: &Setup) -> String {
    if setup.status.is_usable() { format!("{:.1}", setup.requests) } else { "-".into() }
}
