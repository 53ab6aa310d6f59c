//! A capacity report's lines and tables, which its page shares.

use indicatif::HumanCount;
use narrowcast_jobs::{CapacityReport, KvDtype, Setup, Status};

use super::{count, grid, paragraphs, section, size};

/// A header, in which `>` aligns right, and rows.
pub type Table = (Vec<String>, Vec<Vec<String>>);

pub fn capacity(report: &CapacityReport) -> String {
    let titled = |(title, (header, rows)): (String, Table)| Some(format!("{title}\n{}", grid(header, rows)));
    let setups = setups(report).into_iter().map(|(title, setup)| {
        let lines = facts(report, setup).into_iter().map(|[name, value]| format!("{name:11}{value}"));
        section(&title, lines)
    });
    let parts = [Some(format!("{}\n  {}", report.model, summary(report)))]
        .into_iter()
        .chain(tables(report).into_iter().map(titled));
    paragraphs(parts.chain([section("Notes", notes(report))]).chain(setups))
}

pub fn summary(report: &CapacityReport) -> String {
    let scheme = report.scheme.map_or("as stored".to_owned(), |scheme| format!("as {scheme}"));
    let [total, active] = [report.total_params, report.active_params].map(parameters);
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
    let sizes = [("ep", setup.ep), ("dp", setup.dp), ("pp", setup.pp)].into_iter().filter(|(_, size)| *size > 1);
    sizes.fold(format!("tp {}", setup.tp), |text, (name, size)| format!("{text} {name} {size}"))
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

/// The setup and the nearest that fits, each under its title.
pub fn setups(report: &CapacityReport) -> Vec<(String, &Setup)> {
    let name = |setup: &Setup| format!("{} x {}, {}, in {}", setup.gpus, setup.gpu, split(setup), report.engine);
    let own = report.setup.iter().map(|setup| (format!("{}: {}", name(setup), verdict(setup)), setup));
    own.chain(report.nearest.iter().map(|setup| (format!("The nearest that fits: {}", name(setup)), setup))).collect()
}

pub fn facts(report: &CapacityReport, setup: &Setup) -> Vec<[String; 2]> {
    let mut facts = vec![("verdict", setup.reason.clone())];
    if setup.status.is_usable() {
        let [gpu, weights, overhead, cache] = [
            setup.gpu_bytes,
            setup.rank_weight_bytes + setup.rank_widened_bytes,
            setup.overhead_bytes,
            setup.kv_budget_bytes,
        ]
        .map(size);
        facts.push((
            "each GPU",
            format!(
                "{gpu}, at a memory fraction of {}: {weights} of weights, {overhead} of assumed overhead, {cache} of cache",
                setup.memory_fraction
            ),
        ));
        let dtype = if report.kv_dtype == KvDtype::Fp8 { "FP8" } else { "BF16" };
        facts.push((
            "cache",
            format!(
                "{} in {dtype}: {:.2} requests of {}",
                count(setup.kv_tokens, "token"),
                setup.requests,
                HumanCount(report.context)
            ),
        ));
    }
    if let Some(bounds) = &setup.bounds {
        let rate = |rate: f64| HumanCount(rate as u64);
        facts.push((
            "bounds",
            format!(
                "memory bandwidth allows at most {} tokens/s for one request, and {} for all",
                rate(bounds.one_request),
                rate(bounds.all_requests)
            ),
        ));
        facts.extend(
            bounds.all_to_all.map(|bound| ("", format!("all-to-all traffic allows at most {} tokens/s", rate(bound)))),
        );
    }
    facts.extend(setup.command.clone().filter(|_| setup.fits).map(|command| ("launch", command)));
    facts.into_iter().map(|(name, value)| [name.to_owned(), value]).collect()
}

pub fn notes(report: &CapacityReport) -> Vec<String> {
    let schemes = report.schemes.iter().filter(|scheme| !scheme.status.is_usable());
    let refusals = schemes.map(|scheme| {
        format!("{} does not serve {}: {}", report.engine, scheme.scheme, scheme.reason.as_deref().unwrap_or_default())
    });
    refusals.chain(report.assumptions.iter().cloned()).collect()
}

pub fn tables(report: &CapacityReport) -> Vec<(String, Table)> {
    let words = |words: &[&str]| Vec::from_iter(words.iter().map(|&word| word.to_owned()));
    let bytes = |bytes: &Option<u64>| bytes.map_or("-".to_owned(), size);
    let groups = report.groups.iter().map(|group| {
        let name = if group.counted { group.group.clone() } else { format!("{} (not counted)", group.group) };
        [name, parameters(group.params), parameters(group.active_params)]
            .into_iter()
            .chain(group.bytes.iter().map(bytes))
            .collect()
    });
    let all = ["all".to_owned(), parameters(report.total_params), parameters(report.active_params)].into_iter();
    let all = all.chain(report.schemes.iter().map(|scheme| bytes(&scheme.weight_bytes))).collect();
    let header = words(&["role", ">parameters", ">active"])
        .into_iter()
        .chain(report.schemes.iter().map(|scheme| format!(">{}", scheme.scheme)));

    let caches = report.caches.iter().map(|cache| {
        let kind = cache.window.map_or(cache.kind.clone(), |window| format!("{}, {window} tokens", cache.kind));
        [kind, cache.layers.to_string()]
            .into_iter()
            .chain([cache.bytes_per_token, cache.bytes_per_request].concat().into_iter().map(size))
            .collect()
    });
    let figures = |setup: &Setup| match setup.status.is_usable() {
        true => {
            [split(setup), size(setup.rank_weight_bytes + setup.rank_widened_bytes), format!("{:.1}", setup.requests)]
        }
        false => [split(setup), "-".into(), "-".into()],
    };
    let splits = report.splits.iter().enumerate().map(|(row, setup)| {
        let reason = match report.splits[..row].iter().find(|earlier| earlier.reason == setup.reason) {
            _ if setup.status == Status::Loads => String::new(),
            Some(earlier) => format!(", as {}", split(earlier)),
            None => format!(": {}", setup.reason),
        };
        figures(setup).into_iter().chain([format!("{}{reason}", verdict(setup))]).collect()
    });
    let fewest = report
        .fewest
        .iter()
        .map(|setup| [setup.gpu.clone(), setup.gpus.to_string()].into_iter().chain(figures(setup)).collect());
    let context = HumanCount(report.context);
    let gpus = report.setup.as_ref().map_or(0, |setup| setup.gpus);
    let mut tables: Vec<(String, Table)> = vec![
        ("Weights".into(), (header.collect(), groups.chain([all]).collect())),
        (
            format!("KV cache, for a request of {context} tokens"),
            (words(&["kind", ">layers", ">a token", ">in FP8", ">a request", ">in FP8"]), caches.collect()),
        ),
        (
            format!("Splits of {}", count(gpus, "GPU")),
            (words(&["split", ">weights on a rank", ">requests", "verdict"]), splits.collect()),
        ),
        (
            format!("The fewest GPUs, in {}", report.engine),
            (words(&["GPU", ">count", "split", ">weights on a rank", ">requests"]), fewest.collect()),
        ),
    ];
    tables.retain(|(_, (_, rows))| !rows.is_empty());
    tables
}
