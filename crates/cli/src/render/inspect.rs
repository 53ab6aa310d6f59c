//! The report of `inspect`.

use indicatif::HumanCount;
use narrowcast_jobs::InspectReport;

use super::files;
use super::table::{Column, Table};
use super::text::{count, paragraphs, size};

pub fn inspect(report: &InspectReport) -> String {
    paragraphs([
        Some(heading(report)),
        Some(roles(report).to_text()),
        Some(dtypes(report).to_text()),
        files::copied(&report.copied_files),
        files::skipped(&report.skipped_files),
    ])
}

fn heading(report: &InspectReport) -> String {
    let family = report.family.clone().unwrap_or_else(|| {
        format!("unknown ({}); roles are guessed from names", report.model_type.as_deref().unwrap_or("no model_type"))
    });
    let mut layers = report.layers.to_string();
    if report.mtp_layers > 0 {
        layers += &format!(", and {} for multi-token prediction", report.mtp_layers);
    }
    if report.experts > 0 {
        let layout = report.layout.as_deref().unwrap_or_default();
        layers += &format!("; {}, stored {layout}", count(report.experts, "expert"));
    }
    let sizes = format!(
        "{}; {} in {} and {}",
        count(report.parameters, "parameter"),
        size(report.weight_bytes),
        count(report.tensors, "tensor"),
        count(report.shards, "shard")
    );
    format!(
        "{}\n  family      {family}\n  layers      {layers}\n  convention  {}\n  size        {sizes}",
        report.model, report.spelling
    )
}

fn roles(report: &InspectReport) -> Table {
    let columns = [
        Column::left("role"),
        Column::left("group"),
        Column::left("format"),
        Column::right("tensors"),
        Column::right("parameters"),
        Column::right("size"),
        Column::left("example"),
    ];
    let rows = report.roles.iter().map(|row| {
        [
            row.role.clone(),
            row.group.clone(),
            row.format.clone(),
            HumanCount(row.tensors).to_string(),
            HumanCount(row.parameters).to_string(),
            size(row.bytes),
            row.example.clone(),
        ]
    });
    Table::new(columns, rows)
}

fn dtypes(report: &InspectReport) -> Table {
    let columns = [Column::left("dtype"), Column::right("tensors"), Column::right("size")];
    let rows =
        report.dtypes.iter().map(|row| [row.dtype.clone(), HumanCount(row.tensors).to_string(), size(row.bytes)]);
    Table::new(columns, rows)
}
