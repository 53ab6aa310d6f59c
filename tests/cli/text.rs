//! Data files as people save them, tokenizers and chat templates.

use serde_json::json;

use crate::support::{Model, Work, count, edit_json};

const WORDS: [&str; 8] = ["one", "two", "drei", "四", "user", "assistant", "system", "<s>"];

pub fn prepared() -> Work {
    let work = Work::with(&Model::lively("qwen3"));
    work.add_tokenizer("source", &WORDS);
    work
}

/// The sequences of a file. The first of [`WORDS`] is 1.
pub fn tokens(work: &Work, name: &str, content: impl AsRef<[u8]>, flags: &str) -> Vec<Vec<i64>> {
    work.write(name, content);
    tokens_of(work, &format!("{name} {flags}"))
}

/// `arguments` follow `--text`.
pub fn tokens_of(work: &Work, arguments: &str) -> Vec<Vec<i64>> {
    let found = work.logits(&format!("source --text {arguments}"));
    (0..found.len() / 2).map(|number| found[&format!("input_ids.{number}")].ids()).collect()
}

/// With a byte-order mark and Windows line endings, in UTF-8 and in UTF-16.
fn forms(text: &str) -> [Vec<u8>; 3] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [text.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into()]
}

#[test]
fn plain_text_is_cut_into_consecutive_sequences() {
    let work = prepared();
    for form in forms("one two\ndrei 四\n\none\n") {
        assert_eq!(tokens(&work, "a.txt", form, "--length 2"), [vec![1, 2], vec![3, 4], vec![1]]);
    }
    assert_eq!(tokens(&work, "a.txt", "one two drei ".repeat(9000), "--length 2 --sequences 2"), [[1, 2], [3, 1]]);
}

#[test]
fn a_record_is_one_sequence() {
    let work = prepared();
    let records = [r#"{"text": "one 四 two drei"}"#, r#"{"input_ids": [0, 9, 8], "attention_mask": [0, 1, 1]}"#];
    for (name, text) in [("a.jsonl", records.join("\n\n")), ("a.JSON", format!("[\n{}\n]\n", records.join(",\n")))] {
        for form in forms(&text) {
            assert_eq!(tokens(&work, name, form, "--length 3"), [vec![1, 4, 2], vec![9, 8]]);
        }
    }
}

#[test]
fn chats_go_through_the_template() {
    let work = prepared();
    let chats = [
        json!({"messages": [{"role": "user", "content": " ONE "}, {"role": "assistant", "content": [{"text": "two"}]}]}),
        json!({"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]}),
    ];
    work.write("chats.json", json!(chats).to_string());
    work.run("logits source --text chats.json --out l.safetensors").fails_with(&["chats.json", "record 1", "template"]);
    let template = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m['content'].strip().lower() }}{% endfor %}";
    let settings = json!({"bos_token": {"content": "<s>"}, "chat_template": template});
    work.write("source/tokenizer_config.json", settings.to_string());
    assert_eq!(tokens(&work, "chats.json", json!(chats).to_string(), ""), [[8, 5, 1, 6, 2]; 2]);

    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    edit_json(work.path("source/tokenizer_config.json"), |settings| settings["chat_template"] = endless.into());
    work.run("logits source --text chats.json --out l.safetensors").fails_with(&["record 1", "template"]);
}

#[test]
fn a_tiktoken_file_merges_by_rank() {
    use base64::prelude::*;
    let mut model = Model::lively("granitemoe");
    model.config["vocab_size"] = 600.into();
    model.add("model.embed_tokens.weight", &[600, 256]);
    let work = Work::with(&model);
    let pieces = (0..=u8::MAX).map(|byte| vec![byte]).chain(["bc", "ab", " a", "34", "12"].map(Vec::from));
    let lines = pieces.enumerate().map(|(rank, piece)| format!("{} {rank}\n", BASE64_STANDARD.encode(piece)));
    work.write("source/tiktoken.model", String::from_iter(lines));
    work.write("source/tokenizer_config.json", r#"{"added_tokens_decoder": {"262": {"content": "[EOS]"}}}"#);
    // Digits go in threes, so 3 and 4 do not merge.
    assert_eq!(tokens(&work, "a.txt", "abc a1234[EOS]", ""), [[97, 256, 258, 260, 51, 52, 262]]);
}

#[test]
fn the_built_in_text_needs_no_argument() {
    let work = prepared();
    let report = work.verify("source source");
    assert!(report["passed"] == true && report["text"]["sequences"] == 16 && count(&report["text"]["plain_chats"]) > 0);
}

#[test]
fn bad_data_is_named_with_its_cause() {
    let work = prepared();
    let cases: [(&str, &[u8], &str); 17] = [
        ("a.txt", b"", "empty"),
        ("a.txt", b"one\ncaf\xe9 two", "line 2"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.xlsx", b"PK", ".jsonl"),
        ("a.jsonl.gz", b"{}", "decompressed"),
        ("a.csv", b"text\none\n\"two\nthree\n", "never closed at line 3"),
        ("a.csv", b"id,text\n1,one,two\n", "line 2"),
        ("a.csv", b"text\ncaf\xe9\n", "UTF-8"),
        ("a.csv", b"one two one two\ntwo\n", "header"),
        ("a.csv", b"Export\n\ntext\none\n", "Remove the rows above"),
        ("a.csv", b"Export,\nq,a\n", "without a name"),
        ("a.json", b"[{\"text\": \"one\"}", "not closed"),
        ("a.jsonl", b"{\"text\": \"one\"}\n{\"text\": ", "line 2"),
        ("a.jsonl", b"{\"text\": \"one\"}\n{\"q\": \"two\", \"a\": \"one\"}", "--column"),
        ("a.jsonl", b"{\"text\": \"\"}", "only empty records"),
        ("a.jsonl", b"{\"input_ids\": [1, -100]}", "whole numbers"),
        ("a.jsonl", b"{\"input_ids\": [1, 128]}", "vocabulary"),
    ];
    for (name, content, cause) in cases {
        work.write(name, content);
        work.run(&format!("verify source source --text {name}")).fails_with(&[name, cause]);
    }
    std::fs::remove_file(work.path("source/tokenizer.json")).unwrap();
    work.run("verify source source").fails_with(&["tokenizer.json", "input_ids"]);
}

/// transformers 5.21 splits `a  1` in this way for SmolLM2.
#[test]
fn a_llama_with_gpt2s_class_splits_text_as_that_does() {
    let work = Work::with(&Model::lively("llama"));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let split = json!({"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, bytes]});
    let merges = json!({"type": "BPE", "vocab": {"a": 0, "1": 1, "Ġ": 2, "ĠĠ": 3}, "merges": ["Ġ Ġ"]});
    work.write("source/tokenizer.json", json!({"pre_tokenizer": split, "model": merges}).to_string());
    work.write("text.txt", "a  1");
    for (class, ids) in [("GPT2Tokenizer", 4), ("PreTrainedTokenizerFast", 3)] {
        work.write("source/tokenizer_config.json", json!({"tokenizer_class": class}).to_string());
        assert_eq!(work.logits("source --text text.txt")["input_ids.0"].shape, [ids], "{class}");
    }
}

/// transformers 5.21 gives these for a Llama 2 tokenizer.
#[test]
fn only_a_legacy_llama_tokenizer_puts_a_space_after_a_special_token() {
    let work = Work::with(&Model::lively("llama"));
    let pieces = json!({"type": "BPE", "vocab": {"<s>": 0, "▁": 1, "a": 2, "▁a": 3}, "merges": ["▁ a"]});
    let file = json!({"normalizer": {"type": "Prepend", "prepend": "▁"}, "model": pieces});
    work.write("source/tokenizer.json", file.to_string());
    for (legacy, ids) in [(false, [3, 0, 2]), (true, [3, 0, 3])] {
        let settings = json!({"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "bos_token": "<s>"});
        work.write("source/tokenizer_config.json", settings.to_string());
        assert_eq!(tokens(&work, "a.txt", "a<s>a", ""), [ids]);
    }
    work.write("source/tokenizer_config.json", r#"{"tokenizer_class": "OwnTokenizer"}"#);
    assert!(work.verify("source source --text a.txt")["warnings"].to_string().contains("OwnTokenizer"));
}

#[test]
fn a_template_sees_what_vllm_gives_it() {
    let work = prepared();
    let call = json!({"function": {"name": "f", "arguments": "{\"word\": \"drei\"}"}});
    let parts = json!([{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]);
    let messages = json!([{"role": "developer", "content": parts}, {"role": "assistant", "tool_calls": [call]}]);
    let tools = json!([{"function": {"name": "f", "parameters": {"two": 1, "one": 1}}}]);
    let render = |class: &str, template: &str, record: serde_json::Value| {
        let settings = json!({"chat_template": template, "tokenizer_class": class});
        work.write("source/tokenizer_config.json", settings.to_string());
        tokens(&work, "a.json", record.to_string(), "").remove(0)
    };
    let plain = |template: &str| render("TokenizersBackend", template, json!({"messages": messages}));
    assert_eq!(plain("{{ 'one' if tools is iterable else 'two' }}"), [2]);
    assert_eq!(plain("{{ messages[1].tool_calls[0].function.arguments.word }}"), [3]);
    assert_eq!(plain("{{ messages[0].role }} {{ messages[0].content }}"), [7, 1, 2]);
    assert_eq!(
        plain("{% for m in messages %}{% for p in m['content'] %}{{ p.text }} 四 {% endfor %}{% endfor %}"),
        [1, 4, 2, 4]
    );
    let keys = "{{ tools[0].function.parameters | join(' ') }}";
    for (class, ids) in [("TokenizersBackend", [2, 1]), ("TikTokenTokenizer", [1, 2])] {
        assert_eq!(render(class, keys, json!({"messages": messages, "tools": tools})), ids);
    }
}

#[test]
fn what_is_too_large_is_cut_or_refused() {
    let work = prepared();
    let long = json!({"text": "one two ".repeat(5 << 20)}).to_string();
    assert_eq!(tokens(&work, "a.jsonl", &long, "--length 3"), [[1, 2, 1]]);
    let refuses = |name: &str, content: &str, words: &[&str]| {
        work.write(name, content);
        work.run("logits source --out l.safetensors --text a.jsonl").fails_with(words);
    };
    refuses("a.jsonl", &long, &["record 1", "--length"]);
    refuses("a.jsonl", &format!("{{\"input_ids\": [{}1]}}", "1,".repeat(3 << 20)), &["line 1", "limit"]);
    work.write("a.jsonl", r#"{"messages": [{"role": "user", "content": "one"}]}"#);
    refuses("source/chat_template.jinja", "{{ 'ab ' * 10000000 }}", &["template", "limit"]);
    refuses("source/config.json", &format!("{{\"a\": [{}1]}}", "1,".repeat(1 << 20)), &["config.json", "limit"]);
}
