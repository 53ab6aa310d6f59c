//! The report of `doctor`.

use narrowcast_jobs::DoctorReport;

use super::table::{Column, Table};
use super::text::{count, device, paragraphs, section, size};

pub fn doctor(report: &DoctorReport) -> String {
    let cpu = format!("{}, {}, {} kernels", report.architecture, count(report.threads, "thread"), report.kernels);
    let benchmarks = report.bench.iter().map(|bench| {
        format!("one layer of {} on {}: {:.2} s", bench.shape, count(bench.tokens, "token"), bench.seconds)
    });
    paragraphs([
        section("CPU", [cpu]),
        section("CUDA", cuda_lines(report)),
        section("Models run", report.device.iter().map(device)),
        checks(report),
        section("Calibration", benchmarks),
    ])
}

fn cuda_lines(report: &DoctorReport) -> Vec<String> {
    let library =
        |name: &str, version: &Option<String>| format!("{name:10}{}", version.as_deref().unwrap_or("not found"));
    let mut lines = vec![library("driver", &report.driver)];
    if !report.gpus.is_empty() {
        lines.push(library("cuBLAS", &report.cublas));
        lines.push(library("cuSOLVER", &report.cusolver));
    }
    for (index, gpu) in report.gpus.iter().enumerate() {
        let memory = size(gpu.memory_bytes);
        lines.push(format!("cuda:{index:<5}{}, {memory}, compute capability {}", gpu.name, gpu.capability));
    }
    lines
}

fn checks(report: &DoctorReport) -> Option<String> {
    if report.checks.is_empty() {
        return None;
    }
    let columns = [Column::left("check"), Column::right("difference"), Column::right("limit"), Column::left("")];
    let rows = report.checks.iter().map(|check| {
        let mark = if check.passed { "" } else { "FAILED" };
        [check.name.clone(), format!("{:.1e}", check.error), format!("{:.0e}", check.limit), mark.to_owned()]
    });
    let verdict = if report.passed { "PASSED" } else { "FAILED" };
    Some(format!("Against the CPU\n{}\n\n{verdict}", Table::new(columns, rows).to_text()))
}
