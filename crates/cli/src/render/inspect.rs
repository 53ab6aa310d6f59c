use indicatif::HumanCount;
use narrowcast_jobs::InspectReport;

use super::{count, files, paragraphs, size, table};

pub fn inspect(report: &InspectReport) -> String {
    let family = report.family.clone().unwrap_or_else(|| {
        format!("unknown ({}); roles are guessed from names", report.model_type.as_deref().unwrap_or("no model_type"))
    });
    let mut layers = report.layers.to_string();
    if report.mtp_layers > 0 {
        layers += &format!(", and {} for multi-token prediction", report.mtp_layers);
    }
    if report.experts > 0 {
        layers +=
            &format!("; {}, stored {}", count(report.experts, "expert"), report.layout.as_deref().unwrap_or_default());
    }
    let heading = format!(
        "{}\n  family    {family}\n  layers    {layers}\n  spelling  {}\n  size      {}; {} in {} and {}",
        report.model,
        report.spelling,
        count(report.parameters, "parameter"),
        size(report.weight_bytes),
        count(report.tensors, "tensor"),
        count(report.shards, "shard")
    );
    let roles = report.roles.iter().map(|row| {
        let [tensors, parameters] = [row.tensors, row.parameters].map(|number| HumanCount(number).to_string());
        [
            row.role.clone(),
            row.group.clone(),
            row.format.clone(),
            tensors,
            parameters,
            size(row.bytes),
            row.example.clone(),
        ]
    });
    let dtypes =
        report.dtypes.iter().map(|row| [row.dtype.clone(), HumanCount(row.tensors).to_string(), size(row.bytes)]);
    paragraphs([
        Some(heading),
        Some(table(["role", "group", "format", ">tensors", ">parameters", ">size", "example"], roles)),
        Some(table(["dtype", ">tensors", ">size"], dtypes)),
        files::copied(&report.copied_files),
        files::skipped(&report.skipped_files),
    ])
}
