//! Each fault gets exit 2, the file or tensor by name, and nothing left behind.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Model, Tensor, Work, edit_json};

const SHARD: &str = "model-00002-of-00003.safetensors";
const INDEX: &str = "source/model.safetensors.index.json";
const FLAGS: &str = "--scheme fp8-block --shard-size 200kB";

fn refuses(family: &str, words: &[&str], edit: impl FnOnce(&mut Model)) {
    let mut model = Model::of(family);
    edit(&mut model);
    Work::with(&model).refuses(FLAGS, words);
}

fn with_header(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

#[test]
fn a_nan_or_infinity_names_its_tensor_whether_it_is_quantized_or_copied() {
    for (name, bits) in
        [("model.layers.1.mlp.down_proj.weight", 0x7FC0u16), ("model.norm.weight", 0x7F80), ("lm_head.weight", 0xFF80)]
    {
        refuses("llama", &[name, ".safetensors", "NaN or an infinity"], |model| {
            *model.tensors.get_mut(name).unwrap().data.last_chunk_mut().unwrap() = bits.to_le_bytes();
        });
    }
}

#[test]
fn tensors_that_contradict_the_config_are_found_from_the_headers() {
    let last = "model.layers.1.mlp.down_proj.weight";
    let mut model = Model::of("llama");
    model.add(last, &[256, 128]);
    Work::with(&model).refuses("--scheme mxfp4 --dry-run", &[last, "[256, 128]", "[256, 256]"]);
    refuses("llama", &[last, "no shard holds"], |model| _ = model.tensors.remove(last));
    refuses("llama", &[last, "I32"], |model| {
        _ = model.tensors.insert(last.into(), Tensor::new(Dtype::I32, &[256, 256], [0.0; 1 << 16]))
    });
    refuses("llama", &["lm_head.weight"], |model| _ = model.tensors.remove("lm_head.weight"));
    refuses("llama", &["model.layers.1.", "no place"], |model| model.config["num_hidden_layers"] = 1.into());
    refuses("mixtral", &["experts.4.w1", "no place"], |model| {
        model.add("model.layers.0.block_sparse_moe.experts.4.w1.weight", &[128, 256])
    });
    refuses("granitemoe", &["input_linear", "each expert"], |model| model.config["intermediate_size"] = 256.into());
    refuses("qwen3_moe", &["two names"], |model| model.add("model.layers.0.mlp.experts.down_proj", &[4, 256, 128]));
    refuses("qwen3_next", &["mtp.", "no shard holds"], |model| model.add("mtp.fc.weight", &[256, 512]));
}

#[test]
fn an_unusable_config_names_its_key() {
    for value in [json!("256"), json!(0), json!(-1), json!(2.5), json!(1e18), json!(null)] {
        refuses("llama", &["config.json", "hidden_size"], |model| model.config["hidden_size"] = value);
    }
    refuses("llama", &["num_hidden_layers", "limit"], |model| model.config["num_hidden_layers"] = 10_000_000.into());
    refuses("mixtral", &["experts", "limit"], |model| model.config["num_local_experts"] = 10_000_000.into());
    let work = Work::with(&Model::of("llama"));
    for text in ["", "[]", "{\"model_type\": \"llama\",", &"{\"a\":".repeat(100_000)] {
        work.write("source/config.json", text);
        work.refuses(FLAGS, &["config.json", "not valid"]);
    }
}

#[test]
fn a_damaged_shard_is_named() {
    let work = Work::with(&Model::of("llama"));
    let path = format!("source/{SHARD}");
    let whole = fs::read(work.path(&path)).unwrap();
    let entry =
        |shape: &str, offsets: &str| format!(r#""t":{{"dtype":"BF16","shape":{shape},"data_offsets":{offsets}}}"#);
    let cases = [
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        (whole[..100].to_vec(), "truncated"),
        ([&whole[..], &[0]].concat(), "trailing"),
        (Vec::new(), "too short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n".to_vec(), "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>".to_vec(), "not a safetensors file"),
        (with_header("{\"t\": 1}", 0), "unreadable"),
        (with_header(&format!("{{{}}}", entry("[4294967296,4294967296,4]", "[0,0]")), 0), "does not match"),
        (with_header(&format!("{{{}}}", entry("[2]", "[4,8]")), 8), "offsets"),
        (with_header(&format!("{{{}}}", entry("[0]", "[0,18446744073709551615]")), 0), "does not match"),
        (with_header(&format!("{{{},{}}}", entry("[1]", "[0,2]"), entry("[1]", "[2,4]")), 4), "repeats tensor t"),
        (with_header("{}", 0), "lacks tensor"),
    ];
    for (content, cause) in cases {
        work.write(&path, content);
        work.refuses(FLAGS, &[SHARD, cause]);
    }
    fs::remove_file(work.path(&path)).unwrap();
    work.refuses(FLAGS, &[SHARD, "missing"]);
    std::os::unix::fs::symlink("nowhere", work.path(&path)).unwrap();
    work.refuses(FLAGS, &[SHARD, "links"]);
    work.script(&format!("rm {path} {INDEX}")).succeeds();
    work.refuses(FLAGS, &["one of 2 shards"]);
}

#[test]
fn an_index_may_not_point_outside_the_folder() {
    let work = Work::with(&Model::of("llama"));
    fs::copy(work.path(&format!("source/{SHARD}")), work.path(SHARD)).unwrap();
    for outside in [format!("../{SHARD}"), work.path(SHARD).display().to_string()] {
        edit_json(work.path(INDEX), |index| index["weight_map"]["lm_head.weight"] = outside.into());
        work.refuses(FLAGS, &["index.json", "outside the folder"]);
    }
}

#[test]
fn two_sets_of_weights_are_ambiguous() {
    let work = Work::with(&Model::of("llama"));
    Model::of("llama").save_file(&work.path("source/model.safetensors"), |_| true);
    work.refuses(FLAGS, &["two sets of weights"]);
}

#[test]
fn a_folder_of_something_else_says_what_it_holds() {
    let cases: [(&[&str], &str); 6] = [
        (&["config.json", "pytorch_model.bin"], "pickle"),
        (&["model-q4.gguf"], "GGUF"),
        (&["adapter_config.json", "adapter_model.safetensors"], "LoRA"),
        (&["config.json", "consolidated.safetensors"], "Hugging Face layout"),
        (&["model.safetensors"], "no config.json"),
        (&["notes.txt"], "not a checkpoint"),
    ];
    for (files, word) in cases {
        let work = Work::new();
        files.iter().for_each(|file| work.write(&format!("source/{file}"), "{}"));
        work.refuses(FLAGS, &["source", word]);
        work.run("inspect source").fails_with(&[word]);
    }
    Work::new().refuses(FLAGS, &["source", "No such file"]);
    refuses("llama", &["lora_A", "Merge"], |model| {
        model.add("model.layers.0.self_attn.q_proj.lora_A.weight", &[8, 256])
    });
}

#[test]
fn a_tokenizer_that_is_a_pointer_or_a_broken_link_stops_the_run() {
    let work = Work::with(&Model::of("llama"));
    work.write(
        "source/tokenizer.json",
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 9\n", "0".repeat(64)),
    );
    work.refuses(FLAGS, &["tokenizer.json", "git lfs pull"]);
    work.script("ln -sf nowhere source/tokenizer.json").succeeds();
    work.refuses(FLAGS, &["tokenizer.json"]);
}

#[test]
fn resource_flags_are_checked() {
    let work = Work::with(&Model::of("llama"));
    work.write("file", "");
    for flag in [
        "--threads 0",
        "--memory 1MB",
        "--memory lots",
        "--device cuda",
        "--device tpu",
        "--device-memory 0",
        "--scratch file",
    ] {
        work.refuses(&format!("{FLAGS} {flag}"), &[flag.split(' ').next().unwrap()]);
    }
    work.refuses("--scheme mxfp4 --shard-size 0", &["shard size"]);
    work.refuses("--scheme mxfp4 --kernels mmx", &["scalar"]);
    work.converted(
        "--scheme mxfp4 --method rtn --device cpu --threads 3 --memory 64MiB --device-memory 8GB --scratch tmp",
    );
}

#[test]
fn a_tensors_name_cannot_drive_the_terminal() {
    refuses("llama", &["\\u{1b}[2J"], |model| model.add("model.layers.9.\u{1b}[2J.mlp.up_proj.weight", &[2, 2]));
}
