//! Everything in `examples/` runs.

use narrowcast::{ConvertOptions, ErrorKind, Recipe};

use crate::support::{Model, Work, files_of, repository};

#[path = "../../examples/convert.rs"]
#[expect(dead_code, reason = "its main reads the process's arguments")]
mod library_example;

#[path = "../../examples/gate.rs"]
#[expect(dead_code, reason = "its main reads the process's arguments")]
mod gate_example;

#[test]
fn the_gate_example_passes_a_sound_folder_and_stops_a_damaged_one() {
    let work = Work::with(&Model::lively("llama"));
    work.write_ids("ids.jsonl", &[40]);
    work.converted("--scheme fp8-block");
    let objections =
        || gate_example::objections(&work.path("source"), &work.path("out"), Some(&work.path("ids.jsonl"))).unwrap();
    assert!(objections().is_empty());
    work.write("out/config.json", "{}");
    assert!(objections()[0].contains("config.json"));
}

#[test]
fn completions_know_every_command() {
    let script = Work::new().run("completions bash").succeeds().stdout;
    assert!(["batch", "finish", "--drop-downloads"].iter().all(|word| script.contains(word)));
}

#[test]
fn every_recipe_converts_a_deepseek() {
    let work = Work::with(&Model::of("deepseek_v3").with_mtp());
    let recipes = files_of(repository("examples/recipes"));
    assert!(!recipes.is_empty());
    for (name, recipe) in recipes {
        work.write(&name, recipe);
        assert!(work.converted(&format!("--recipe {name}")).is_quantized("model.layers.1.mlp.experts.0.up_proj"));
    }
}

#[test]
fn the_library_example_falls_back_to_a_scheme_that_loads() {
    let work = Work::with(&Model::llama(96, [3, 1, 32], 128));
    let report = library_example::convert_to_fp8(&work.path("source"), &work.path("out")).unwrap();
    assert!(report.roles.iter().any(|row| row.format == "fp8-channel"));
    assert_eq!(narrowcast::inspect(work.path("out")).unwrap().weight_bytes, report.weight_bytes);

    let no_scheme = ConvertOptions::new(work.path("source"), work.path("other"), Recipe::default());
    assert_eq!(narrowcast::convert(&no_scheme).unwrap_err().kind(), ErrorKind::Options);
    assert_eq!(narrowcast::inspect(work.path("absent")).unwrap_err().kind(), ErrorKind::Source);
}
