//! A batch's results as JSON, Markdown, JUnit and HTML.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use minijinja::Environment;
use minijinja::value::Serde;
use narrowcast_checkpoint::AtomicFile;
use narrowcast_writer::read_document;

use super::{BatchOptions, BatchReport, JobReport};
use crate::Error;
use crate::card::markdown::{KL_DECIMALS, PERPLEXITY_DECIMALS, figure, text};

const JSON_FILE: &str = "results.json";
const MARKDOWN_FILE: &str = "results.md";
const JUNIT_FILE: &str = "results.xml";
const HTML_FILE: &str = "results.html";

const BYTES_PER_GB: f64 = 1e9;

/// Refuses a folder in which the results would replace someone else's files.
pub(super) fn check_place(folder: &Path, overwrite: bool) -> Result<(), Error> {
    if folder.exists() && !folder.is_dir() {
        return Err(Error::options(format!("{}: is a file. Name a folder as the job file's output", folder.display())));
    }
    // These keys tell an earlier batch's results from other files of the same names. The first release wrote no page.
    let earlier = read_document::<serde_json::Value>(&folder.join(JSON_FILE)).unwrap_or_default();
    let is_ours = |name: &str| earlier["jobs"][0].get(if name == HTML_FILE { "error" } else { "up_to_date" }).is_some();
    for name in
        [JSON_FILE, MARKDOWN_FILE, JUNIT_FILE, HTML_FILE].into_iter().filter(|name| !overwrite && !is_ours(name))
    {
        let file = folder.join(name);
        if file.exists() {
            return Err(Error::output(format!(
                "{}: is not a batch's. Pass --overwrite to replace it, or choose another output",
                file.display()
            )));
        }
    }
    Ok(())
}

/// Keeps other batches out for as long as the file is open, where the file system has locks.
pub(super) fn lock(folder: &Path) -> Result<File, Error> {
    fs::create_dir_all(folder).map_err(narrowcast_writer::Error::writing(folder))?;
    let lock = File::open(folder).map_err(narrowcast_writer::Error::writing(folder))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Err(narrowcast_writer::Error::Busy { path: folder.to_owned(), job: "batch" }.into());
    }
    Ok(lock)
}

pub(super) fn write(folder: &Path, report: &BatchReport, options: &BatchOptions) -> Result<(), Error> {
    match options.page {
        Some(page) => replace(&folder.join(HTML_FILE), &page(report))?,
        None => _ = fs::remove_file(folder.join(HTML_FILE)),
    }
    replace(&folder.join(JSON_FILE), &format!("{:#}\n", serde_json::json!(report)))?;
    replace(&folder.join(MARKDOWN_FILE), &markdown(report))?;
    replace(&folder.join(JUNIT_FILE), &junit(report))
}

/// Whole or not at all, since a pipeline may read it at any time.
pub(super) fn replace(path: &Path, content: &str) -> Result<(), Error> {
    Ok(AtomicFile::write(path, content.as_bytes()).map_err(narrowcast_writer::Error::writing(path))?)
}

fn markdown(report: &BatchReport) -> String {
    let title = if report.passed { "Every job passed" } else { "Not every job passed" };
    let mut page = format!("# {title}\n\n");
    page += "| job | result | GB | mean KL | limit | top-1 % | perplexity | the source's |\n";
    page += "|---|---|--:|--:|--:|--:|--:|--:|\n";
    page.extend(report.jobs.iter().map(table_row));
    page += "\n";
    for job in &report.jobs {
        for note in job.message.iter().chain(&job.warnings) {
            page += &format!("- **{}**: {}\n", text(&job.name), text(note));
        }
    }
    page
}

fn table_row(job: &JobReport) -> String {
    let verification = job.verification.as_ref();
    let cells = [
        text(&job.name),
        job.status.label().to_owned(),
        format!("{:.2}", job.weight_bytes as f64 / BYTES_PER_GB),
        figure(verification.and_then(|found| found.mean_kl), KL_DECIMALS),
        verification.map_or("-".into(), |found| found.max_kl.to_string()),
        figure(verification.map(|found| 100.0 * found.top1), 2),
        figure(verification.and_then(|found| found.perplexity), PERPLEXITY_DECIMALS),
        figure(verification.and_then(|found| found.source_perplexity), PERPLEXITY_DECIMALS),
    ];
    format!("| {} |\n", cells.join(" | "))
}

fn junit(report: &BatchReport) -> String {
    let mut environment = Environment::new();
    environment.add_template(JUNIT_FILE, include_str!("results.xml")).expect("a valid template");
    let template = environment.get_template(JUNIT_FILE).expect("it has been added");
    let xml = template.render(Serde(report)).expect("the template fits the report");
    // XML cannot hold control characters at all, nor these two.
    let is_forbidden =
        |symbol: char| (symbol.is_control() && symbol != '\n') || matches!(symbol, '\u{fffe}' | '\u{ffff}');
    xml.replace(is_forbidden, " ") + "\n"
}
