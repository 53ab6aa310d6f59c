//! The report of `doctor`.

use narrowcast_jobs::{DoctorReport, PhaseReport};

use super::table::{Column, Table};
use super::text::{activations, count, device, paragraphs, section, size};

pub fn doctor(report: &DoctorReport) -> String {
    let cpu = format!("{}, {}, {} kernels", report.architecture, count(report.threads, "thread"), report.kernels);
    paragraphs([
        section("CPU", [cpu]),
        section("CUDA", cuda_lines(report)),
        section("Models run", report.device.iter().map(device)),
        checks(report),
        section("Calibration", bench_lines(report)),
        report.bench.as_ref().and_then(|bench| phases(&bench.phases)),
    ])
}

fn bench_lines(report: &DoctorReport) -> Vec<String> {
    let Some(bench) = &report.bench else { return Vec::new() };
    let outcome = if bench.dry_run { "a dry run".to_owned() } else { format!("{:.2} s", bench.seconds) };
    let mut memory = format!("at most {} of the host's memory", size(report.host_bytes.unwrap_or(0)));
    if bench.memory.device_bytes > 0 {
        memory += &format!(" and {} of the GPU's", size(bench.memory.device_bytes));
    }
    vec![
        format!("one layer of {} on {}: {outcome}", bench.shape, count(bench.tokens, "token")),
        memory,
        activations(&bench.memory, report.scratch_bytes.unwrap_or(0)),
    ]
}

fn phases(phases: &[PhaseReport]) -> Option<String> {
    if phases.is_empty() {
        return None;
    }
    let columns = [
        Column::left("phase"),
        Column::right("seconds"),
        Column::right("launches"),
        Column::right("waits"),
        Column::right("to the GPU"),
        Column::right("to the host"),
    ];
    let row = |name: &str, phases: &[PhaseReport]| {
        let total = |figure: fn(&PhaseReport) -> u64| phases.iter().map(figure).sum::<u64>();
        [
            name.to_owned(),
            format!("{:.2}", phases.iter().map(|phase| phase.seconds).sum::<f64>()),
            total(|phase| phase.launches).to_string(),
            total(|phase| phase.waits).to_string(),
            size(total(|phase| phase.bytes_to_device)),
            size(total(|phase| phase.bytes_to_host)),
        ]
    };
    let rows = phases.chunks(1).map(|one| row(&one[0].name, one)).chain([row("all", phases)]);
    Some(Table::new(columns, rows).to_text())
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
