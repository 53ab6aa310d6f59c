//! `convert --part` and `finish`.

use std::collections::BTreeSet;
use std::fs;

use crate::support::hub::{Answer, Hub};
use crate::support::{Model, Work, count, files_of, flip_a_bit};

const FLAGS: &str = "--scheme fp8-block --shard-size 300kB";

fn prepared(flags: &str) -> Work {
    let work = Work::with(&Model::of("qwen3_moe"));
    work.write("source/tokenizer/extra.json", "{}");
    work.write("source/README.md", "---\nlicense: mit\n---\n");
    work.convert(&format!("source whole {flags}"));
    work
}

fn part(work: &Work, part: &str) -> serde_json::Value {
    work.convert(&format!("source out {FLAGS} --part {part}"))
}

#[test]
fn parts_in_any_order_give_the_bytes_of_one_run() {
    // The last two leave some parts with nothing to write.
    for flags in [FLAGS, "--scheme mxfp4", "--scheme mxfp4 --layout grouped --ep 2"] {
        let work = prepared(flags);
        for index in [2, 0, 1] {
            assert_eq!(work.convert(&format!("source out {flags} --part {index}/3"))["outcome"], "part-written");
            assert!(!work.path("out/config.json").exists() && !work.path("out/narrowcast-grouped.json").exists());
        }
        fs::rename(work.path("source"), work.path("away")).unwrap();
        assert_eq!(work.run("finish out --json").json()["parts"], 3);
        assert!(work.run("finish out --json").json()["parts"].is_null());
        fs::rename(work.path("away"), work.path("source")).unwrap();
        assert_eq!(work.convert(&format!("source out {flags} --part 1/3"))["outcome"], "up-to-date");
        assert!(files_of(work.path("out")) == files_of(work.path("whole")), "{flags}");
    }
}

#[test]
fn parts_run_at_once_or_in_folders_of_their_own() {
    let work = prepared(FLAGS);
    let each = |out: &str| {
        format!("for i in 0 1 2 3 4 5; do narrowcast convert source {out} {FLAGS} --part $i/6 & done; wait")
    };
    work.script(&format!("{}; narrowcast finish out", each("out"))).succeeds();
    work.script(&format!("{}; mkdir joined; cp -R own?/. joined; narrowcast finish joined", each("own$i"))).succeeds();
    assert!(["out", "joined"].iter().all(|name| files_of(work.path(name)) == files_of(work.path("whole"))));
}

#[test]
fn finish_refuses_missing_damaged_and_mismatched_parts() {
    let work = prepared(FLAGS);
    work.run("finish source").fails_with(&["holds no parts"]);
    let shard = part(&work, "1/3")["part"]["shards"][0].as_str().unwrap().to_owned();
    part(&work, "0/2");
    part(&work, "2/3");
    work.run("finish out").fails_with(&["missing part", "another N"]);
    part(&work, "0/3");

    flip_a_bit(work.path("out").join(&shard));
    work.run("finish out").fails_with(&[&shard, "changed", "part 1/3"]);
    // Only the damaged shard is written again.
    let again = part(&work, "1/3");
    assert!(count(&again["reused_shards"]) > 0);
    assert_eq!(again["reused_shards"], again["part"]["shards"].as_array().unwrap().len() - 1);

    work.run("convert source out --scheme mxfp4 --part 2/3").fails_with(&["recipe differs", "every part"]);
    work.convert("source other --scheme mxfp4 --shard-size 300kB --part 2/3");
    work.script("cp other/.narrowcast/part-2-of-3.json out/.narrowcast").succeeds();
    work.run("finish out").fails_with(&["part 2/3", "scheme"]);
    assert!(!work.path("out/config.json").exists());

    // A whole run takes over what the parts have done.
    let report = work.convert(&format!("source out {FLAGS}"));
    assert!(
        report["reused_shards"] == count(&report["shards"])
            && files_of(work.path("out")) == files_of(work.path("whole"))
    );
}

#[test]
fn wrong_parts_are_refused() {
    let work = Work::with(&Model::of("llama"));
    for wrong in ["3/3", "1", "0/0", "a/b", "0/100001"] {
        work.refuses(&format!("{FLAGS} --part {wrong}"), &["--part", "I/N"]);
    }
    work.refuses(&format!("{FLAGS} --part 0/2 --overwrite"), &["--overwrite"]);
}

#[test]
fn a_part_downloads_only_its_own_sources() {
    let mut work = Work::new();
    Model::of("llama").save_with(&work.path("source"), |index| index / 2);
    let hub = Hub::serve(files_of(work.path("source")), |_, _| Answer::Normal);
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    let downloads = [0, 1, 2].map(|index| {
        work.convert(&format!("org/model out --scheme fp8-block --shard-size 100kB --drop-downloads --part {index}/3"));
        let shards = hub.take_seen().into_iter().filter(|seen| !seen.is_peek && seen.file.ends_with(".safetensors"));
        BTreeSet::from_iter(shards.map(|seen| seen.file))
    });
    assert!(downloads.iter().all(|files| (1..=6).contains(&files.len())), "{downloads:?}");
    work.run("finish out").succeeds();
    assert!(hub.take_seen().is_empty());
    work.run("check out").succeeds();
}

#[test]
fn parts_cannot_mix_two_versions_of_a_source_that_differ_in_a_few_values() {
    let work = prepared(FLAGS);
    part(&work, "0/3");
    // Saved again with the same values, it is the same source.
    let mut model = Model::of("qwen3_moe");
    model.save(&work.path("source"));
    part(&work, "1/3");
    model.tensor("model.embed_tokens.weight").data[1000] ^= 1;
    model.save(&work.path("source"));
    work.run(&format!("convert source out {FLAGS} --part 2/3")).fails_with(&["part 0/3", "another version"]);
    work.run("finish out").fails_with(&["missing part 2/3"]);
}
