//! Names, numbers and paragraphs, as every report writes them.

use bytesize::ByteSize;
use indicatif::HumanCount;
use narrowcast_jobs::DeviceReport;

/// From this size on, a second decimal is shown.
const TERABYTE: u64 = 1_000_000_000_000;

/// Escapes control characters. Names come from checkpoints, and must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for char in text.chars() {
        if char.is_control() && char != '\n' {
            safe.extend(char.escape_default());
        } else {
            safe.push(char);
        }
    }
    safe
}

pub fn size(bytes: u64) -> String {
    let size = ByteSize(bytes).display().si();
    if bytes < TERABYTE { size.to_string() } else { format!("{size:.2}") }
}

pub fn device(report: &DeviceReport) -> String {
    format!("on {}, because {}", report.name, report.reason)
}

pub fn count(number: u64, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", HumanCount(number))
}

/// A titled list, or nothing if it is empty.
pub fn section(title: &str, lines: impl IntoIterator<Item = String>) -> Option<String> {
    let lines: String = lines.into_iter().map(|line| format!("\n  {line}")).collect();
    (!lines.is_empty()).then(|| format!("{title}{lines}"))
}

/// Joins the parts that are present, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

/// Where a calibration's activations wait.
pub fn activations(memory: &narrowcast_jobs::CalibrationMemory, scratch_bytes: u64) -> String {
    let on_gpu = (memory.device_bytes > 0).then(|| format!("{} on the GPU, ", size(memory.activations_on_device)));
    let on_host = size(memory.activations_on_host);
    format!(
        "activations: {}{on_host} in the host's memory, {} on disk",
        on_gpu.unwrap_or_default(),
        size(scratch_bytes)
    )
}
