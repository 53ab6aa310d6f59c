//! The texts inside the program. A language model wrote them for this project.

use jiff::Zoned;
use jiff::civil::date;
use jiff::tz::TimeZone;

/// Prose, code, maths, chats and several languages, as JSON Lines.
pub(crate) const EVALUATION: &str = include_str!("../builtin/evaluation.jsonl");

/// The same kinds of text and tool calls, on other subjects.
pub(crate) const CALIBRATION: &str = include_str!("../builtin/calibration.jsonl");

/// What a chat template is told the time is, so that the tokens are the same on every day.
pub(crate) fn now() -> Zoned {
    date(2025, 1, 1).to_zoned(TimeZone::UTC).expect("an ordinary date")
}
