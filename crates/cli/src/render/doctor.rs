use narrowcast_jobs::DoctorReport;

use super::{count, device, paragraphs, section, size, table};

pub fn doctor(report: &DoctorReport) -> String {
    let cpu = format!("{}, {}, {} kernels", report.architecture, count(report.threads, "thread"), report.kernels);
    let libraries = [("driver", &report.driver), ("cuBLAS", &report.cublas), ("cuSOLVER", &report.cusolver)];
    let libraries = libraries.into_iter().take(if report.gpus.is_empty() { 1 } else { 3 });
    let libraries = libraries.map(|(name, version)| format!("{name:10}{}", version.as_deref().unwrap_or("not found")));
    let gpus = report.gpus.iter().enumerate().map(|(index, gpu)| {
        format!("cuda:{index:<5}{}, {}, compute capability {}", gpu.name, size(gpu.memory_bytes), gpu.capability)
    });
    let checks = report.checks.iter().map(|check| {
        let verdict = if check.passed { "" } else { "FAILED" };
        [check.name.clone(), format!("{:.1e}", check.error), format!("{:.0e}", check.limit), verdict.to_owned()]
    });
    let bench = report.bench.iter().map(|bench| {
        format!("one layer of {} on {}: {:.2} s", bench.shape, count(bench.tokens, "token"), bench.seconds)
    });
    paragraphs([
        section("CPU", [cpu]),
        section("CUDA", libraries.chain(gpus)),
        section("Models run", report.device.iter().map(device)),
        (!report.checks.is_empty()).then(|| {
            let verdict = if report.passed { "PASSED" } else { "FAILED" };
            format!("Against the CPU\n{}\n\n{verdict}", table(["check", ">difference", ">limit", ""], checks))
        }),
        section("Calibration", bench),
    ])
}
