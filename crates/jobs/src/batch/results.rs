//! A batch's results as JSON, Markdown and JUnit.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use crate::card::markdown::{figure, text};
use minijinja::Environment;
use minijinja::value::Serde;
use narrowcast_checkpoint::AtomicFile;
use narrowcast_writer::read_document;

use crate::Error;
use crate::batch::{BatchReport, JobReport};

/// Refuses a folder in which the results would replace someone else's files.
pub(crate) fn check_place(folder: &Path, overwrite: bool) -> Result<(), Error> {
    if folder.exists() && !folder.is_dir() {
        return Err(Error::options(format!("{}: is a file. Name a folder as the job file's output", folder.display())));
    }
    let earlier = read_document::<serde_json::Value>(&folder.join("results.json"));
    let may_replace = overwrite || earlier.is_some_and(|earlier| earlier["jobs"][0]["up_to_date"].is_boolean());
    match ["json", "md", "xml"]
        .map(|ending| folder.join("results").with_extension(ending))
        .iter()
        .find(|file| file.exists() && !may_replace)
    {
        Some(file) => Err(Error::options(format!(
            "{}: is not a batch's. Pass --overwrite to replace it, or choose another output",
            file.display()
        ))),
        None => Ok(()),
    }
}

/// Keeps other batches out for as long as the file is open, where the file system has locks.
pub(crate) fn lock(folder: &Path) -> Result<File, Error> {
    let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
    let lock = lock.map_err(narrowcast_writer::Error::writing(folder))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let problem = "another batch is writing here. Wait for it, or choose another output".to_owned();
        return Err(narrowcast_writer::Error::Folder { path: folder.to_owned(), problem }.into());
    }
    Ok(lock)
}

pub(crate) fn write(folder: &Path, report: &BatchReport) -> Result<(), Error> {
    replace(&folder.join("results.json"), &format!("{:#}\n", serde_json::json!(report)))?;
    replace(&folder.join("results.md"), &markdown(report))?;
    replace(&folder.join("results.xml"), &junit(report))
}

/// Whole or not at all, since a pipeline may read it at any time.
pub(crate) fn replace(path: &Path, content: &str) -> Result<(), Error> {
    Ok(AtomicFile::write(path, content.as_bytes()).map_err(narrowcast_writer::Error::writing(path))?)
}

fn markdown(report: &BatchReport) -> String {
    let row = |job: &JobReport| {
        let found = job.verification.as_ref();
        let cells = [
            figure(Some(job.weight_bytes as f64 / 1e9), 2),
            figure(found.and_then(|found| found.mean_kl), 5),
            found.map_or("-".into(), |found| found.max_kl.to_string()),
            figure(found.map(|found| 100.0 * found.top1), 2),
            figure(found.and_then(|found| found.perplexity), 3),
            figure(found.and_then(|found| found.source_perplexity), 3),
        ];
        format!("| {} | {} | {} |\n", text(&job.name), job.status.label(), cells.join(" | "))
    };
    let notes = report.jobs.iter().flat_map(|job| {
        job.message.iter().chain(&job.warnings).map(|note| format!("- **{}**: {}\n", text(&job.name), text(note)))
    });
    format!(
        "# {}\n\n| job | result | GB | mean KL | limit | top-1 % | perplexity | the source's |\n|---|---|--:|--:|--:|--:|--:|--:|\n{}\n{}",
        if report.passed { "Every job passed" } else { "Not every job passed" },
        String::from_iter(report.jobs.iter().map(row)),
        String::from_iter(notes)
    )
}

fn junit(report: &BatchReport) -> String {
    let mut environment = Environment::new();
    environment.add_template("results.xml", include_str!("results.xml")).expect("a valid template");
    let rendered = environment.get_template("results.xml").and_then(|template| template.render(Serde(report)));
    // XML cannot hold these at all.
    rendered.expect("the template fits the report").replace(|char: char| char.is_control() && char != '\n', " ") + "\n"
}
