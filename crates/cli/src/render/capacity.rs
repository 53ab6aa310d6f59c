//! A capacity report's lines and tables, which its page shares.

use indicatif::HumanCount;
use narrowcast_jobs::{CapacityReport, KvDtype, Setup, Status};
use serde::Serialize;

use super::engines::kernel;
use super::table::{Column, Table};
use super::text::{count, paragraphs, section, size};

#[derive(Serialize)]
pub struct TitledTable {
    title: String,
    table: Table,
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
    name: String,
    value: String,
    is_command: bool,
}

impl SetupFact {
    fn prose(name: &str, value: String) -> Self {
        Self { name: name.to_owned(), value, is_command: false }
    }
}

pub fn capacity(report: &CapacityReport) -> String {
    let mut parts = vec![Some(format!("{}\n  {}", report.model, summary(report)))];
    for TitledTable { title, table } in tables(report) {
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
    let scheme = match report.scheme {
        _ if report.has_recipe => "under the recipe".to_owned(),
        Some(scheme) => format!("as {scheme}"),
        None => "as stored".to_owned(),
    };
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

/// In the engine's own flags.
pub fn split(setup: &Setup) -> String {
    let server = if setup.split_flags.is_empty() { "one GPU" } else { &setup.split_flags };
    if setup.replicas > 1 { format!("{} servers of {server}", setup.replicas) } else { server.to_owned() }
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
        facts.extend(setup.kernels.iter().filter_map(kernel).map(|line| SetupFact::prose("kernel", line)));
        let memory = format!(
            "{}, at a memory fraction of {}: {} of weights, {} of assumed overhead, {} of cache",
            size(setup.gpu_bytes),
            setup.memory_fraction as f32,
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
    if setup.fits {
        facts.extend(launch_facts(setup));
    }
    facts
}

fn launch_facts(setup: &Setup) -> Vec<SetupFact> {
    let mut facts = Vec::new();
    for (node, command) in setup.commands.iter().enumerate() {
        let name = if setup.nodes > 1 { format!("node {node}") } else { "launch".to_owned() };
        facts.push(SetupFact { name, value: command.clone(), is_command: true });
    }
    if setup.nodes > 1 {
        facts.push(SetupFact::prose("", "HEAD_NODE is the address of node 0".to_owned()));
    }
    if setup.replicas > 1 {
        let advice = "each on GPUs and a port of its own, behind a load balancer";
        facts.push(SetupFact::prose("", format!("start {} such servers, {advice}", setup.replicas)));
    }
    facts
}

pub fn notes(report: &CapacityReport) -> Vec<String> {
    let schemes = report.schemes.iter().filter(|scheme| !scheme.status.is_usable());
    let refusals = schemes.map(|scheme| {
        format!("{} does not serve {}: {}", report.engine, scheme.scheme, scheme.reason.as_deref().unwrap_or_default())
    });
    let of_gpus = report.gpu_refusals.iter().map(|reason| format!("{} does not serve it {reason}", report.engine));
    report.advice.iter().cloned().chain(refusals).chain(of_gpus).chain(report.assumptions.iter().cloned()).collect()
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
    TitledTable { title: "Weights".into(), table: Table { columns, rows } }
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
    TitledTable { title, table: Table::new(columns, rows) }
}

/// Those of one server, and those of several that fit. The ones that serve the most come first.
pub fn shown_splits(report: &CapacityReport) -> Vec<&Setup> {
    let mut splits: Vec<_> = report.splits.iter().filter(|setup| setup.replicas == 1 || setup.fits).collect();
    let rate = |setup: &Setup| setup.requests_per_second.unwrap_or(0.0);
    splits.sort_by(|left, right| rate(right).total_cmp(&rate(left)));
    splits
}

fn splits_table(report: &CapacityReport) -> TitledTable {
    let columns = [
        Column::left("split"),
        Column::right("weights on a rank"),
        Column::right("requests"),
        Column::right("served a second"),
        Column::prose("verdict"),
    ];
    let splits = shown_splits(report);
    let rows = splits.iter().enumerate().map(|(index, setup)| {
        let explanation = explain_split(setup, &splits[..index]);
        [split(setup), weights_on_rank(setup), requests(setup), served(setup), explanation]
    });
    let gpus = report.setup.as_ref().map_or(0, |setup| setup.gpus);
    TitledTable { title: format!("Splits of {}", count(gpus, "GPU")), table: Table::new(columns, rows) }
}

/// The verdict with its reason, or with a pointer to an earlier row that has the same reason.
fn explain_split(setup: &Setup, earlier_rows: &[&Setup]) -> String {
    let verdict = verdict(setup);
    if setup.status == Status::Loads {
        return verdict.to_owned();
    }
    match earlier_rows.iter().find(|earlier| earlier.reason == setup.reason) {
        Some(_) => format!("{verdict}, as above"),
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
    TitledTable { title, table: Table::new(columns, rows) }
}

fn weights_on_rank(setup: &Setup) -> String {
    if setup.status.is_usable() { size(setup.rank_weight_bytes + setup.rank_widened_bytes) } else { "-".into() }
}

fn requests(setup: &Setup) -> String {
    if setup.status.is_usable() { format!("{:.1}", setup.requests) } else { "-".into() }
}

pub fn served(setup: &Setup) -> String {
    setup.requests_per_second.map_or("-".to_owned(), |rate| format!("{rate:.2}"))
}
