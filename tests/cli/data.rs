//! Data in the forms that people have it in: formats, kinds of records, folders, mixes, draws and the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;

use serde_json::{Value, json};

use crate::support::hub::{Answer, Hub};
use crate::support::{Work, count, read_json, repository};
use crate::text::{prepared, tokens, tokens_of};

const CALIBRATE: &str = "source out --scheme mxfp4 --dry-run";

fn fixture(name: &str) -> Vec<u8> {
    fs::read(repository("tests/fixtures/data").join(name)).unwrap()
}

fn with_template(template: &str) -> Work {
    let work = prepared();
    work.write("source/chat_template.jinja", template);
    work
}

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// The records of `numbers.parquet`.
fn numbers(rows: std::ops::Range<usize>) -> String {
    lines(rows.map(|row| json!({"input_ids": [row / 100, row % 100]})))
}

#[test]
fn chats_give_the_same_tokens_in_every_form() {
    // Each character of the whole chat becomes a token, so nothing can differ unseen.
    let work = with_template("{{ ([messages, tools] | tojson(ensure_ascii=true)).replace(' ', '_') | join(' ') }}");
    let symbols = Vec::from_iter(('!'..='~').map(String::from));
    work.add_tokenizer("source", &Vec::from_iter(symbols.iter().map(String::as_str)));
    let expected = tokens(&work, "clean.json", fixture("chats.json"), "");
    assert_eq!(BTreeSet::from_iter(&expected).len(), 6);
    for name in ["datasets.parquet", "datasets.csv", "pandas-zstd.parquet", "spreadsheet.csv"] {
        assert!(tokens(&work, name, fixture(name), "") == expected, "{name}");
    }
    let text = lines(serde_json::from_slice::<Vec<Value>>(&fixture("chats.json")).unwrap());
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    assert!(tokens(&work, "a.json.gz", gzip.finish().unwrap(), "") == expected);
    assert!(tokens(&work, "a.jsonl.zst", zstd::encode_all(text.as_bytes(), 1).unwrap(), "") == expected);
}

#[test]
fn the_usual_records_are_known() {
    let work = with_template("{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}");
    let say = |role: &str, content: &str| json!([{"role": role, "content": content}]);
    let records = [
        json!({"instruction": "one", "input": "two", "output": "drei"}),
        json!({"instruction": "one", "input": "", "output": "drei", "system": "two"}),
        json!({"prompt": "one", "completion": " two"}),
        json!({"prompt": say("User", "one"), "completion": say("assistant", "two")}),
        json!({"id": "a", "sentence": "two", "label": 1}),
    ];
    let expected = [vec![5, 1, 2, 6, 3], vec![7, 2, 5, 1, 6, 3], vec![1, 2], vec![5, 1, 6, 2], vec![2]];
    assert_eq!(tokens(&work, "a.jsonl", lines(records), ""), expected);
    assert_eq!(tokens(&work, "a.csv", "Text\r\none, two\r\n\"two\r\none\"\r\n", ""), [[0, 2], [2, 1]]);
}

#[test]
fn a_flag_names_other_columns() {
    let work = with_template("{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}");
    work.write("a.csv", "sep=;\nq;a;text\none;two;drei\n");
    assert_eq!(tokens_of(&work, "a.csv"), [[3]]);
    assert_eq!(tokens_of(&work, "a.csv --column a"), [[2]]);
    assert_eq!(tokens_of(&work, "a.csv --column user=q --column assistant=a"), [[5, 1, 6, 2]]);
    for (flags, words) in [("--column b", ["\"b\"", "\"q\""]), ("--column speaker=q", ["speaker=q", "assistant"])] {
        work.run(&format!("verify source source --text a.csv {flags}")).fails_with(&words);
        work.run(&format!("convert {CALIBRATE} --calibration a.csv {flags}")).fails_with(&words);
    }
}

#[test]
fn empty_records_are_skipped_and_counted() {
    let work = prepared();
    let text = "{\"text\": \"one\", \"score\": NaN}\n{\"text\": NaN}\n{\"text\": \" \"}\n{\"messages\": []}\n\
                {\"text\": \"two NaN\", \"score\": -Infinity}\n";
    assert_eq!(tokens(&work, "a.jsonl", text, ""), [vec![1], vec![2, 0]]);
    assert_eq!(tokens_of(&work, "a.jsonl --seed 1 --sequences 2").len(), 2);
    assert_eq!(work.verify("source source --text a.jsonl")["text"]["empty_records"], 3);
    assert_eq!(work.convert(&format!("{CALIBRATE} --calibration a.jsonl"))["calibration"]["empty_records"], 3);
}

#[test]
fn a_seed_draws_the_same_records_from_every_form() {
    let work = prepared();
    let drawn = tokens(&work, "numbers.parquet", fixture("numbers.parquet"), "--seed 3 --sequences 12");
    let thousands = BTreeSet::from_iter(drawn.iter().map(|ids| ids[0] / 10));
    assert_eq!((BTreeSet::from_iter(&drawn).len(), thousands.len()), (12, 3));
    assert_ne!(tokens_of(&work, "numbers.parquet --seed 4 --sequences 12"), drawn);
    assert_eq!(tokens_of(&work, "numbers.parquet --seed 3 --sequences 40")[..12], drawn);

    work.write("parts/a.jsonl", numbers(0..700));
    work.write("parts/more/b.jsonl", numbers(700..3000));
    for name in ["README.md", "dataset_info.json", ".hidden.jsonl"] {
        work.write(&format!("parts/{name}"), "no data");
    }
    for name in ["parts", "'parts/**/*.jsonl'"] {
        assert_eq!(tokens_of(&work, &format!("{name} --seed 3 --sequences 12")), drawn, "{name}");
    }
    assert_eq!(tokens_of(&work, "'parts/*/b*' --sequences 1"), [[7, 0]]);
    assert!(work.verify("source source --text parts --sequences 1")["warnings"].to_string().contains("--seed"));

    let passages =
        tokens(&work, "a.txt", "one ".repeat(900) + &"two ".repeat(900), "--seed 1 --length 4 --sequences 9");
    assert_eq!(BTreeSet::from_iter(passages), BTreeSet::from([vec![1; 4], vec![2; 4]]));
}

#[test]
fn several_sources_are_mixed_by_weight() {
    let work = prepared();
    work.write("a.jsonl", lines((0..40).map(|row| json!({"input_ids": [1, row, 2]}))));
    work.write("b.csv", String::from("text\n") + &"one\n".repeat(5));
    let mixed = |flags: &str| work.convert(&format!("{CALIBRATE} --calibration a.jsonl --calibration b.csv {flags}"));
    assert_eq!(mixed("--sequences 8")["calibration"]["tokens"], 4 * 3 + 4);
    let by_flags = mixed("--sequences 8 --weights 3,1")["calibration"].clone();
    assert_eq!((count(&by_flags["tokens"]), &by_flags["data"]), (6 * 3 + 2, &json!("a.jsonl and b.csv")));
    work.write("in/mix.toml", "sequences = 8\nmix = [{ data = '../a.jsonl', weight = 3 }, { data = '../b.*' }]");
    assert_eq!(
        work.convert(&format!("{CALIBRATE} --recipe in/mix.toml"))["calibration"]["fingerprint"],
        by_flags["fingerprint"]
    );

    let short = mixed("--sequences 20");
    assert_eq!(short["calibration"]["tokens"], 15 * 3 + 5);
    assert!(short["warnings"].to_string().contains("b.csv gives 5 sequences"));
    for (weights, word) in [("1", "--weights"), ("1,0", "positive")] {
        work.run(&format!("convert {CALIBRATE} --calibration a.jsonl --calibration b.csv --weights {weights}"))
            .fails_with(&[word]);
    }
}

#[test]
fn a_hub_dataset_is_read_through_its_parquet_files() {
    let mut work = with_template("{{ messages[0].role }}");
    let files = [
        ("ids/train-00000-of-00002.parquet", "numbers.parquet"),
        ("ids/train-00001-of-00002.parquet", "datasets.parquet"),
        ("ids/test-00000-of-00001.parquet", "datasets.parquet"),
        ("chats/train/0000.parquet", "datasets.parquet"),
    ];
    let hub = Hub::serve(BTreeMap::from(files.map(|(name, file)| (name.into(), fixture(file)))), |_, _| Answer::Normal);
    work.environment = vec![("HF_ENDPOINT", hub.endpoint())];
    assert_eq!(tokens_of(&work, "org/data:ids --sequences 2"), [[0, 0], [0, 1]]);
    assert_eq!(Vec::from_iter(hub.take_seen().into_iter().map(|seen| seen.file)), [files[0].0]);
    assert_eq!(tokens_of(&work, "org/data:ids/test --sequences 2"), [[5], [7]]);
    work.run("verify source source --text org/data").fails_with(&["chats/train, ids/test, ids/train"]);
    work.run("verify source source --text org/other").fails_with(&["org/other", "404"]);

    work.environment.push(("HF_HUB_OFFLINE", "1".into()));
    work.convert("source out --scheme mxfp4 --calibration org/data:ids --sequences 4");
    assert_eq!(read_json(work.path("out/narrowcast.json"))["calibration"]["data"], "org/data:ids");
}

#[test]
fn a_damaged_parquet_file_never_gives_a_panic() {
    let work = with_template("one");
    let sound = fixture("datasets.parquet");
    let mut refusals = 0;
    for place in (4..sound.len() / 2).step_by(37) {
        let mut damaged = sound.clone();
        damaged[place] ^= 0x55;
        work.write("a.parquet", damaged);
        let run = work.run(&format!("convert {CALIBRATE} --calibration a.parquet"));
        assert!(matches!(run.code, Some(0 | 2)) && !run.stderr.contains("panicked"), "{run:?}");
        refusals += usize::from(run.stderr.contains("cannot be read as Parquet"));
    }
    assert!(refusals > 0);
}
