//! The last release's report, as a limit on this one.

use std::fs::File;
use std::path::Path;

use narrowcast_checkpoint::{json, read_range};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Findings, NEGLIGIBLE_KL, on_text};
use crate::{Check, Error, Session, TextFigures, TextReport};

/// A report names each tensor that was not used, and is still far smaller.
const MAX_BYTES: u64 = 64 << 20;
/// How many times the last release's divergence passes, beside the error bar.
const MARGIN: f64 = 1.05;
const STANDARD_ERRORS: f64 = 2.0;
/// A chat template that writes the date changes a text's length by less than this share.
const LENGTH_DRIFT: f64 = 0.02;

/// What a report of `verify --json` says, in any release's form.
pub struct Previous {
    file: String,
    report: Report,
}

#[derive(Deserialize)]
struct Report {
    passed: bool,
    activations: Option<IgnoredAny>,
    served_as: Option<String>,
    #[serde(flatten)]
    whole: PreviousText,
    /// The first release's reports have one text, and no such list.
    #[serde(default)]
    texts: Vec<PreviousText>,
}

#[derive(Deserialize)]
pub(crate) struct PreviousText {
    text: TextSize,
    #[serde(flatten)]
    divergence: Divergence,
    assistant: Option<Divergence>,
}

#[derive(Deserialize)]
struct TextSize {
    name: String,
    sequences: u64,
    tokens: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct Divergence {
    mean_kl: f64,
    kl_standard_error: Option<f64>,
}

impl Previous {
    /// Refuses a report that did not pass.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let file = path.display().to_string();
        let refuse = |problem: String| Err(Error::input(&file, problem));
        let bytes = File::open(path).and_then(|opened| read_range(&opened, 0..MAX_BYTES + 1));
        let bytes = bytes.map_err(narrowcast_checkpoint::Error::reading(path))?;
        if bytes.len() as u64 > MAX_BYTES {
            return refuse(format!("is over the limit of {MAX_BYTES} bytes. Name a report of `verify --json`"));
        }
        let report: Report = match json::parse(&bytes) {
            Ok(report) => report,
            Err(error) => {
                return refuse(format!("is not a report of `verify --json` that has passed: {error}. Name one"));
            }
        };
        if !report.passed {
            return refuse("is of a candidate that failed. Name the report of the last release".into());
        }
        Ok(Self { file, report })
    }

    /// Refuses it if its inputs were rounded otherwise than the candidate's are. `None` means that those are not.
    pub fn check_served_as(&self, served_as: Option<&str>) -> Result<(), Error> {
        let was_rounded = self.report.activations.is_some();
        // The flags that follow the engine and the GPU depend on the scheme, which may have changed.
        let server = |description: &'_ str| description.split(',').next().map(str::to_owned);
        let earlier = self.report.served_as.as_deref();
        let serves_alike = earlier.zip(served_as).is_none_or(|(then, now)| server(then) == server(now));
        if was_rounded == served_as.is_some() && serves_alike {
            return Ok(());
        }
        let rounding = earlier.map_or(format!("--activations={was_rounded}"), str::to_owned);
        let problem = format!(
            "was measured with other rounding of inputs ({rounding}). Give the same --activations, --engine and --gpu, or \
             verify that release again"
        );
        Err(Error::input(&self.file, problem))
    }

    /// Refuses it if it has no figures for one of a session's texts.
    pub fn check_covers(&self, session: &Session) -> Result<(), Error> {
        self.for_texts(session).map(drop)
    }

    /// Its figures for each of a session's texts.
    pub(crate) fn for_texts(&self, session: &Session) -> Result<Vec<&PreviousText>, Error> {
        let known =
            if self.report.texts.is_empty() { std::slice::from_ref(&self.report.whole) } else { &self.report.texts };
        let find = |text: &TextReport| {
            let same_name = known
                .iter()
                .find(|previous| previous.text.has_name_of(text) && previous.text.has_size_of(text, LENGTH_DRIFT));
            same_name.or(known.iter().find(|previous| previous.text.has_size_of(text, 0.0))).ok_or_else(|| {
                let problem = format!(
                    "has no figures for the {} tokens of {}. Give the --text, --sequences and --length that it was made with",
                    text.tokens, text.name
                );
                Error::input(&self.file, problem)
            })
        };
        session.texts.iter().map(|text| find(&text.report)).collect()
    }
}

impl TextSize {
    fn has_name_of(&self, text: &TextReport) -> bool {
        Path::new(&self.name).file_name() == Path::new(&text.name).file_name()
    }

    fn has_size_of(&self, text: &TextReport, drift: f64) -> bool {
        self.sequences == text.sequences && self.tokens.abs_diff(text.tokens) as f64 <= drift * text.tokens as f64
    }
}

pub(crate) fn check_previous(texts: &[TextFigures], previous: &[&PreviousText], findings: &mut Findings) {
    for (text, then) in texts.iter().zip(previous) {
        let mut compared = vec![("", text.mean_kl, text.kl_standard_error, then.divergence)];
        if let Some((now, then)) = text.assistant.as_ref().zip(then.assistant) {
            compared.push((" on the assistant's turns", now.mean_kl, now.kl_standard_error, then));
        }
        for (part, mean_kl, error, then) in compared {
            let earlier_kl = then.mean_kl;
            // `max` turns a single token's NaN into 0.
            let error_of_gap = error.max(0.0).hypot(then.kl_standard_error.unwrap_or(0.0));
            if mean_kl > MARGIN * earlier_kl + NEGLIGIBLE_KL + STANDARD_ERRORS * error_of_gap {
                let place = on_text(text, texts.len());
                let message =
                    format!("mean KL{part}{place} is {mean_kl:.6}, and the last release's was {earlier_kl:.6}");
                findings.fail(Check::Previous, message);
            }
        }
    }
}
