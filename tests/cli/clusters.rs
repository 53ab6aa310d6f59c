//! Advice and commands for several GPUs and nodes, and placements.

use std::fs;

use serde_json::{Value, json};

use crate::capacity::{deepseek_v32, qwen3_235b, qwen25_7b, sized};
use crate::support::{Model, Work, count, read_json};

fn commands(holder: &Value) -> Vec<&str> {
    holder["commands"].as_array().unwrap().iter().map(|command| command.as_str().unwrap()).collect()
}

#[test]
fn each_node_gets_a_command_with_its_rank_and_the_heads_address() {
    for (engine, last) in [
        ("vllm", "--nnodes 3 --node-rank 2 --master-addr HEAD_NODE --headless"),
        ("sglang", "--nnodes 3 --node-rank 2 --dist-init-addr HEAD_NODE:20000"),
    ] {
        let setup =
            sized(deepseek_v32(), &format!("--engine {engine} --gpu h100 --tp 8 --pp 3 --context 8k"))["setup"].clone();
        let commands = commands(&setup);
        assert!(commands.len() == 3 && commands[2].ends_with(last) && setup["command"] == commands[0], "{commands:?}");
        assert!(commands[0].contains(setup["split_flags"].as_str().unwrap()) && !commands[0].contains("headless"));
    }
    assert_eq!(sized(qwen3_235b(), "--gpu gb200 --tp 8 --context 8k")["setup"]["nodes"], 2);

    let work = Work::with(&Model::moe(4, 256));
    let report = work.convert("source out --scheme fp8-block --ep 4 --nodes 2");
    assert!([0, 1].iter().all(|&engine| commands(&report["engines"][engine]).len() == 2));
}

#[test]
fn a_small_model_gets_replicas_and_a_large_one_keeps_tensor_parallelism_within_a_node() {
    for gpu in ["rtx4090", "l40s", "h100"] {
        let setup = sized(qwen25_7b(), &format!("--scheme fp8-block --gpu {gpu} --gpus 8"))["setup"].clone();
        assert!(count(&setup["tp"]) / count(&setup["dp"]) <= 2 && setup["pp"] == 1, "{setup}");
    }
    let setup = sized(qwen25_7b(), "--engine sglang --gpu l4 --gpus 16 --context 4k")["setup"].clone();
    assert!(setup["replicas"] == 2 && setup["nodes"] == 1 && setup["gpus"] == 16, "{setup}");

    let report = sized(qwen3_235b(), "--gpu rtx4090 --gpus 32 --scheme fp8-block");
    let rate = |setup: &Value| setup["requests_per_second"].as_f64().unwrap_or(0.0);
    let in_nodes = report["splits"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|setup| (4..=8).contains(&count(&setup["tp"])) && setup["cuts_blocks"] == false);
    assert!(rate(&report["setup"]) > 0.0 && in_nodes.clone().all(|other| rate(other) <= rate(&report["setup"])));
}

#[test]
fn a_pipeline_has_whole_nodes_for_stages_and_a_longer_one_is_only_named() {
    let report = sized(deepseek_v32(), "--gpu h100 --gpus 16 --context 128k");
    assert!(report["setup"]["pp"] == 1 || report["setup"]["tp"] == 8, "{}", report["setup"]);
    assert!(report["advice"].to_string().contains("for batch work, --pipeline-parallel-size 16"));
}

#[test]
fn a_higher_memory_fraction_is_named_where_it_would_hold_many_more() {
    let advice =
        |flags: &str| sized(deepseek_v32(), &format!("--gpu h200 --tp 8 --context 32k {flags}"))["advice"].to_string();
    assert!(advice("--memory-fraction 0.7").contains("--memory-fraction 0.93"));
    assert_eq!(advice(""), "[]");
}

#[test]
fn sglang_divides_experts_together_with_their_copies() {
    let on_72 = |flags: &str| {
        sized(deepseek_v32(), &format!("--engine sglang --gpu h100 --ep 72 --dp 72 --context 8k {flags}"))["setup"]
            .clone()
    };
    assert!(on_72("")["reason"].as_str().unwrap().contains("256 experts do not divide"));
    let setup = on_72("--redundant 32");
    let command = setup["command"].as_str().unwrap();
    assert!(setup["fits"] == true && command.contains("--ep-num-redundant-experts 32") && command.contains("deepep"));

    // Each rank has one more expert in each of 58 layers: three matrices of FP8, with a scale for each block.
    let one_more = count(&on_72("--redundant 104")["rank_weight_bytes"]) - count(&setup["rank_weight_bytes"]);
    assert_eq!(one_more, 58 * 3 * (7168 * 2048 + 4 * 56 * 16));

    let work = Work::with(&Model::moe(4, 256));
    work.refuses("--scheme fp8-block --engine sglang --ep 3", &["3 ranks"]);
    let report = work.convert("source out --scheme fp8-block --engine sglang --ep 3 --redundant 2");
    assert!(report["engines"][1]["command"].as_str().unwrap().contains("--tp-size 3 --attn-dp-size 3 --ep-size 3"));
}

#[test]
fn a_recipe_is_sized_as_convert_writes_it() {
    let work = Work::with(&Model::moe(4, 256));
    work.write("recipe.toml", "scheme = 'mxfp4-fp8'\nkeep_roles = 'attention'\ngpu = 'b200'\nep = 2");
    let report = work.run("capacity source --recipe recipe.toml --json").json();
    assert_eq!(report["weight_bytes"], work.convert("source out --recipe recipe.toml")["weight_bytes"]);
    assert!(report["setup"]["gpu"] == "B200" && report["setup"]["ep"] == 2);
    assert_eq!(work.run("capacity source --recipe recipe.toml --gpu l4 --json").json()["setup"]["gpu"], "L4");
}

#[test]
fn the_weight_filter_is_printed_where_experts_have_names_of_their_own() {
    let work = Work::with(&Model::moe(4, 256));
    let has_filter = |flags: &str| {
        let report = work.convert(&format!("source out --dry-run --scheme fp8-block {flags}"));
        report["engines"][0]["command"].as_str().unwrap().contains("--enable-ep-weight-filter")
    };
    assert_eq!(["--ep 2", "--tp 2", "--ep 2 --layout stacked"].map(has_filter), [true, false, false]);
}

#[test]
fn a_placement_is_written_alone_and_claimed_only_for_sglang() {
    let work = Work::with(&Model::moe(4, 256));
    let layers = count(&work.load("source").config["num_hidden_layers"]) as usize;
    work.write("loads.json", json!({"logical_count": vec![[90, 5, 3, 2]; layers]}).to_string());
    let flags = "--ep 2 --redundant 2 --loads loads.json";
    let report = work.run(&format!("place source map.json --json {flags}")).json();
    assert_eq!(work.names_in("."), ["loads.json", "map.json", "source"]);
    assert!(commands(&report)[0].ends_with("--init-expert-location map.json --ep-num-redundant-experts 2"));

    let converted = work.convert(&format!("source out --scheme bf16 {flags}"));
    assert!(
        converted["balance"] == report["balance"]
            && report["balance"]["after"][0].as_f64() < report["balance"]["before"][0].as_f64()
    );
    assert_eq!(read_json(work.path("map.json")), read_json(work.path("out/expert-placement.json")));
    assert!(work.convert(&format!("source for-vllm --scheme bf16 --engine vllm {flags}"))["balance"].is_null());
    assert!(!work.path("for-vllm/expert-placement.json").exists());

    let config = fs::read(work.path("source/config.json")).unwrap();
    work.run(&format!("place source source/config.json {flags}")).fails_with(&["is no placement"]);
    assert_eq!(fs::read(work.path("source/config.json")).unwrap(), config);
    work.run(&format!("place source map.json {flags}")).succeeds();
    work.run("place source map.json --ep 2 --redundant 1").fails_with(&["--redundant 2"]);
    work.run("place source map.json --ep 2").fails_with(&["--loads"]);
    Model::of("mixtral").save(&work.path("mixtral"));
    work.run("place mixtral map.json --ep 2 --redundant 2").fails_with(&["does not follow"]);
}

#[test]
fn the_page_names_each_split_on_its_bar_and_marks_the_chosen_one() {
    let work = Work::new();
    work.write("config.json", qwen3_235b().to_string());
    let report = work.run("capacity config.json --json --gpu h100 --gpus 8 --html page.html").json();
    let page = fs::read_to_string(work.path("page.html")).unwrap();
    let chart = page.split("<svg").nth(1).unwrap().split("</svg>").next().unwrap();
    let chosen: Vec<_> = chart.lines().filter(|line| line.ends_with("(chosen)")).collect();
    assert!(
        chosen.len() == 1 && chosen[0].starts_with(&format!("{}:", report["setup"]["split_flags"].as_str().unwrap()))
    );
    assert!(chart.contains("--tensor-parallel-size 8: "));
}
