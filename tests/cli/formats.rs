//! What `formats/` promises: current schemas, and files of every released version that still open.

use std::fs;

use narrowcast::{ConvertReport, ExportReport, InspectReport, Manifest, Recipe, VerifyReport};
use schemars::generate::SchemaSettings;

use crate::support::{Model, Work, assert_close, files_of, read_tensors, repository};

#[test]
fn the_schemas_are_current() {
    let written = || SchemaSettings::default().for_serialize().into_generator();
    let schemas = [
        ("convert-report", written().into_root_schema_for::<ConvertReport>()),
        ("capacity-report", written().into_root_schema_for::<narrowcast::CapacityReport>()),
        ("batch-report", written().into_root_schema_for::<narrowcast::BatchReport>()),
        ("check-report", written().into_root_schema_for::<narrowcast::CheckReport>()),
        ("place-report", written().into_root_schema_for::<narrowcast::PlaceReport>()),
        ("finish-report", written().into_root_schema_for::<narrowcast::FinishReport>()),
        ("doctor-report", written().into_root_schema_for::<narrowcast::DoctorReport>()),
        ("export-report", written().into_root_schema_for::<ExportReport>()),
        ("verify-report", written().into_root_schema_for::<VerifyReport>()),
        ("compare-report", written().into_root_schema_for::<narrowcast::CompareReport>()),
        ("search-report", written().into_root_schema_for::<narrowcast::SearchReport>()),
        ("inspect-report", written().into_root_schema_for::<InspectReport>()),
        ("error", written().into_root_schema_for::<narrowcast::ErrorReport>()),
        ("manifest", written().into_root_schema_for::<Manifest>()),
    ];
    for (name, schema) in schemas {
        let path = repository(&format!("formats/schemas/{name}.json"));
        let text = format!("{:#}\n", schema.as_value());
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(fs::read_to_string(&path).unwrap() == text, "{name} is stale: run UPDATE_SCHEMAS=1 cargo test");
    }
}

#[test]
fn version_1_files_open_whole() {
    let work = Work::new();
    files_of(repository("tests/fixtures/v1")).iter().for_each(|(name, content)| work.write(name, content));
    let manifest: Manifest = serde_json::from_slice(&fs::read(work.path("out/narrowcast.json")).unwrap()).unwrap();
    let recipe: Recipe = narrowcast::read_recipe(work.path("recipe.toml")).unwrap();
    assert_eq!((manifest.version, manifest.recipe), (1, recipe));

    assert_eq!(work.convert("source out --recipe recipe.toml")["outcome"], "up-to-date");
    work.convert("out decoded --scheme bf16");
    assert_close(&Model::load(&work.path("source")), &work.load("decoded"), 0.15);
    assert_close(&work.load("out"), &work.load("decoded"), 0.0);
}

#[test]
fn version_1_logits_and_references_open_whole() {
    let work = Work::with(&Model::lively("gemma2"));
    for file in ["logits", "reference", "reference-with-head"] {
        let report = work
            .verify(&format!("'{}' source", repository(&format!("tests/fixtures/v1/{file}.safetensors")).display()));
        assert!(report["mean_kl"].as_f64().unwrap() < 1e-6 && report["text"]["tokens"] == 5, "{file}");
    }
}

#[test]
fn version_1_releases_statistics_and_layouts_open_whole() {
    let work = Work::new();
    files_of(repository("tests/fixtures/v1")).iter().for_each(|(name, content)| work.write(name, content));
    let source = format!("'{}'", repository("formats/vectors/layouts/per-expert").display());
    work.run("batch jobs.toml --dry-run").succeeds();
    work.run("check out").succeeds();
    for layout in ["grouped", "grouped-sm100", "vllm-sharded"] {
        work.run(&format!("check {layout}")).succeeds();
        work.run(&format!("repack {layout} back --layout per-expert --overwrite")).succeeds();
        assert!(
            work.load("back").tensors
                == read_tensors(repository("formats/vectors/layouts/per-expert/model.safetensors"))
        );
    }
    let placed =
        work.run(&format!("repack {source} placed --layout grouped --ep 2 --loads statistics.json --json")).json();
    assert!(placed["balance"]["before"][0].as_f64().unwrap() > 1.0);
    let manifest: Manifest = serde_json::from_slice(&fs::read(work.path("verified-manifest.json")).unwrap()).unwrap();
    assert!(manifest.calibration.is_some() && manifest.verification.is_some_and(|found| found.passed));
}
