//! The model card of a conversion.

use std::fs;

use crate::support::{Model, Work, files_of, read_json, repository};

const THEIRS: &str = "\u{feff}---\r\nbase_model: org/pretrained\r\nlicense: other # ours\r\nlicense_name: \"a <b> c\"\r\nlanguage: [en, no]\r\n---\r\n# Ours\r\n";

fn card(work: &Work, folder: &str) -> String {
    fs::read_to_string(work.path(&format!("{folder}/README.md"))).unwrap()
}

#[test]
fn a_card_has_the_base_model_the_licence_the_recipe_and_the_command() {
    let work = Work::with(&Model::of("mixtral"));
    work.write("source/README.md", THEIRS);
    work.write("source/LICENSE", "Terms");
    work.convert("source out --scheme fp8-block --ep 2 --keep '*.o_proj' --base-model org/tuned");
    let text = card(&work, "out");
    let expected = [
        "---\nbase_model: org/tuned\nbase_model_relation: quantized\nlicense: other\n",
        "applies: a &lt;b> c. See LICENSE.",
        "    vllm serve . --tensor-parallel-size 2 --enable-expert-parallel --enable-ep-weight-filter\n",
    ];
    assert!(
        expected.iter().all(|part| text.contains(part)) && !text.contains("pretrained") && !text.contains("false"),
        "{text}"
    );
    assert_eq!(fs::read_to_string(work.path("out/README.source.md")).unwrap(), THEIRS);

    work.write("recipe.toml", text.split_once("## Recipe").unwrap().1.split_once("## Licence").unwrap().0);
    assert_eq!(work.convert("source out --recipe recipe.toml")["outcome"], "up-to-date");

    work.run("repack out stacked --layout stacked").succeeds();
    assert!(card(&work, "stacked").starts_with(expected[0]));
    assert_eq!(fs::read_to_string(work.path("stacked/README.source.md")).unwrap(), THEIRS);
}

#[test]
fn a_licence_that_cannot_be_read_is_a_warning() {
    let work = Work::with(&Model::of("llama"));
    work.write("source/README.md", "---\nlicense: [mit\n---\n");
    assert!(work.convert("source out --scheme mxfp4")["warnings"][0].as_str().unwrap().contains("source/README.md"));
    assert!(
        card(&work, "out").contains("narrowcast")
            && !card(&work, "out").contains("base_model")
            && card(&work, "out").contains("See the source")
    );
}

const PUBLISHED: &str = "---\nlibrary_name: transformers\nlicense: mit\ndatasets:\n- org/chats\ntags:\n- not-for-all-audiences\n- onnx\n\
                         model-index:\n- name: theirs\n---\n# Theirs\n\n## Fidelity\n\nTo the letter.\n";

fn edit(work: &Work, folder: &str, from: &str, to: &str) {
    let text = card(work, folder);
    assert!(text.contains(from), "{text}");
    work.write(&format!("{folder}/README.md"), text.replacen(from, to, 1));
}

#[track_caller]
fn assert_has(text: &str, wanted: &[&str], unwanted: &[&str]) {
    assert!(wanted.iter().all(|part| text.contains(part)), "{text}");
    assert!(unwanted.iter().all(|part| !text.contains(part)), "{text}");
    assert_eq!(text.matches("<!-- narrowcast:").count(), 2, "{text}");
}

#[test]
fn the_source_keeps_its_text_and_what_is_still_true_of_its_metadata() {
    let work = Work::with(&Model::lively("llama"));
    work.write("source/README.md", PUBLISHED);
    let summary = work.run("convert source 'my out' --scheme fp8-block").succeeds().stdout;
    assert!(summary.ends_with("  hf upload my-out 'my out' --private\n"), "{summary}");
    let theirs = "<!-- narrowcast:end -->\n\n# Theirs\n\n## Fidelity\n\nTo the letter.\n";
    let kept = ["library_name: transformers", "- org/chats", "- not-for-all-audiences", theirs];
    assert_has(&card(&work, "my out"), &kept, &["onnx", "model-index", "base_model"]);

    work.convert("'my out' again --scheme mxfp4");
    assert_has(&card(&work, "again"), &kept, &["- fp8-block", "scheme = \"fp8-block\""]);
    work.write_ids("ids.jsonl", &[40]);
    work.verify("source 'my out' --text ids.jsonl --record");
    assert_has(&card(&work, "my out"), &[theirs, "It passed verification against source."], &["Not measured"]);
}

#[test]
fn edits_outside_the_section_survive_reruns_and_replacements() {
    let work = Work::with(&Model::lively("llama"));
    work.write("source/README.md", PUBLISHED);
    work.convert("source out --scheme fp8-block");
    edit(&work, "out", "<!-- narrowcast:begin", "Read this first.\n\n<!-- narrowcast:begin");
    edit(&work, "out", "To the letter.", "By us.");
    edit(&work, "out", "- not-for-all-audiences", "- ours");
    edit(&work, "out", "license: mit", "pipeline_tag: text-generation");
    let edited = card(&work, "out").replace('\n', "\r\n");
    work.write("out/README.md", &edited);
    assert_eq!(work.run("check out").code, Some(1));
    assert_eq!(work.convert("source out --scheme fp8-block")["outcome"], "up-to-date");
    assert_eq!(card(&work, "out"), edited);
    work.run("check out").succeeds();

    let ours = ["Read this first.\n\n<!-- narrowcast:begin", "By us.", "- ours", "pipeline_tag: text-generation"];
    for (scheme, earlier) in [("mxfp4", "fp8-block"), ("fp8-channel", "mxfp4")] {
        work.convert(&format!("source out --scheme {scheme} --overwrite"));
        let text = card(&work, "out");
        assert_has(&text, &ours, &["not-for-all", "\nlicense:", &format!("- {earlier}\n"), "To the letter"]);
        assert_has(&text, &[&format!("- {scheme}\n"), &format!("scheme = \"{scheme}\"")], &[]);
        work.run("check out").succeeds();
    }

    edit(&work, "out", "Not measured.", "It passed.");
    work.run("convert source out --scheme fp8-channel").fails_with(&["README.md has changed", "--overwrite"]);
}

#[test]
fn a_card_that_nobody_has_edited_follows_its_source() {
    let work = Work::with(&Model::lively("llama"));
    work.write("source/README.md", PUBLISHED);
    work.convert("source out --scheme mxfp4");
    work.write("source/README.md", PUBLISHED.replace("mit", "llama3").replace("letter", "word"));
    work.convert("source out --scheme mxfp4 --overwrite");
    assert_has(&card(&work, "out"), &["license: llama3", "To the word."], &["license: mit", "letter"]);
}

#[test]
fn a_batch_keeps_the_edits_to_a_release() {
    let work = Work::with(&Model::lively("llama"));
    work.write_ids("ids.jsonl", &[40]);
    let run_batch = |recipe: &str| {
        work.write(
            "jobs.toml",
            format!("output = 'r'\nsources = 'source'\nverify.text = 'ids.jsonl'\n[recipes.a]\n{recipe}"),
        );
        let job = work.run("batch jobs.toml --json").json()["jobs"][0].clone();
        work.run("check r/source-a").succeeds();
        job
    };
    run_batch("scheme = 'mxfp4'");
    work.write("r/source-a/README.md", card(&work, "r/source-a") + "\nFirst.\n");
    let job = run_batch("scheme = 'mxfp4'");
    assert!(job["up_to_date"] == true && job["warnings"].to_string().contains("sign it again"), "{job}");
    work.write("r/source-a/README.md", card(&work, "r/source-a") + "\nSecond.\n");
    run_batch("scheme = 'mxfp4'\nverify.max_kl = 9");
    work.write("r/source-a/README.md", card(&work, "r/source-a") + "\nThird.\n");
    run_batch("scheme = 'fp8-block'");
    assert_has(
        &card(&work, "r/source-a"),
        &["First.\n\nSecond.\n\nThird.\n", "It passed", "- fp8-block\n"],
        &["- mxfp4"],
    );
}

#[test]
fn a_card_of_version_1_takes_a_verdict_and_is_not_taken_for_the_publishers() {
    let work = Work::new();
    files_of(repository("tests/fixtures/v1")).iter().for_each(|(name, content)| work.write(name, content));
    work.convert("grouped decoded --scheme bf16");
    assert_has(&card(&work, "decoded"), &["scheme = \"bf16\""], &["narrowcast 0.1.0", "\nbase_model:"]);
    assert_eq!(read_json(work.path("decoded/narrowcast.json"))["lineage"][0]["program"], "narrowcast 0.1.0");

    work.write("ids.jsonl", r#"{"input_ids": [1, 0, 0, 1]}"#);
    let source = repository("formats/vectors/layouts/per-expert");
    work.verify(&format!("'{}' grouped --text ids.jsonl --record", source.display()));
    let text = card(&work, "grouped");
    assert!(text.contains("It passed") && text.contains("## Recipe") && !text.contains("Not measured"), "{text}");
    work.run("check grouped").succeeds();
}
