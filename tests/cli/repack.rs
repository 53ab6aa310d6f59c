//! Layouts, against their specification and against the way back.

use std::collections::BTreeMap;
use std::fs;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::{Model, Tensor, Work, files_of, read_json, read_tensors, repository};

const EXPERTS: &str = "model.layers.1.mlp.experts";

#[track_caller]
fn repack(work: &Work, arguments: &str) -> Value {
    work.run(&format!("repack --json --overwrite {arguments}")).json()
}

fn rank(work: &Work, folder: &str, rank: usize) -> BTreeMap<String, Tensor> {
    let descriptor = read_json(work.path(&format!("{folder}/narrowcast-grouped.json")));
    read_tensors(work.path(folder).join(descriptor["ranks"][rank].as_str().unwrap()))
}

/// Five experts that slice two ways.
fn wide() -> Model {
    Model::moe(5, 256)
}

#[test]
fn every_family_comes_back_bit_for_bit_through_every_layout() {
    for family in ["qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "deepseek_v3", "gpt_oss"] {
        let model = Model::of(family);
        let work = Work::with(&if ["qwen3_next", "deepseek_v3"].contains(&family) { model.with_mtp() } else { model });
        for scheme in
            ["bf16", "mxfp4", "fp8-block", "fp8-channel"].into_iter().take(if family == "gpt_oss" { 2 } else { 4 })
        {
            let original = work.converted(&format!("--scheme {scheme}"));
            let slices = if scheme == "fp8-block" { 1 } else { 2 };
            repack(&work, &format!("out first --layout grouped --ep 3 --tp {} --redundant 2", 3 * slices));
            repack(&work, "first second --layout grouped-sm100 --ep 2");
            let stacks = family != "deepseek_v3";
            repack(&work, if stacks { "second third --layout stacked" } else { "second third --layout grouped" });
            repack(
                &work,
                if family == "gpt_oss" { "third back --layout stacked" } else { "third back --layout per-expert" },
            );
            assert!(work.load("back") == original, "{family} {scheme}");
        }
    }
}

#[test]
fn a_rank_has_its_slices_of_its_experts_at_aligned_offsets() {
    let work = Work::with(&wide());
    let out = work.converted("--scheme fp8-block");
    repack(&work, "out grouped --layout grouped --ep 2 --tp 4");
    assert!(
        files_of(work.path("grouped"))
            .keys()
            .all(|file| file != "config.json" && (file.contains('/') || !file.contains("safetensors")))
    );
    // Five experts: the first group of ranks has three. This is the second half of the last two.
    let own = rank(&work, "grouped", 3);
    for (ending, stored) in [("weight", 256), ("weight_scale_inv", 8)] {
        let of = |expert, part| &out.tensors[&format!("{EXPERTS}.{expert}.{part}_proj.{ending}")].data;
        let lower =
            [3, 4].map(|expert| ["gate", "up"].map(|part| of(expert, part)[of(expert, part).len() / 2..].to_vec()));
        let right = [3, 4]
            .map(|expert| Vec::from_iter(of(expert, "down").chunks(stored).flat_map(|row| row[stored / 2..].to_vec())));
        assert!(
            own[&format!("{EXPERTS}.w13_{ending}")].data == lower.concat().concat()
                && own[&format!("{EXPERTS}.w2_{ending}")].data == right.concat()
        );
    }
    assert_eq!(own[&format!("{EXPERTS}.w2_weight_scale_inv")].shape, [2, 2, 1]);
    let bytes = fs::read(work.path("grouped/ranks/rank-00003-of-00004.safetensors")).unwrap();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().iter().filter(|(name, _)| !name.ends_with(".padding"))
    {
        assert_eq!((view.data().as_ptr().addr() - bytes.as_ptr().addr()) % 256, 0, "{name}");
    }
    work.run("repack out cut --layout grouped --tp 4").fails_with(&["256", "--tp 1, 2"]);
}

#[test]
fn blackwell_has_each_blocks_exponent_for_every_row() {
    let work = Work::with(&wide());
    let out = work.converted("--scheme fp8-block");
    repack(&work, "out packed --layout grouped-sm100");
    let packed = &rank(&work, "packed", 0)[&format!("{EXPERTS}.w13_weight_scale_inv")];
    assert_eq!((packed.dtype, &packed.shape[..]), (Dtype::I32, &[5, 1, 512][..]));
    let scales =
        ["gate", "up"].map(|part| out.tensors[&format!("{EXPERTS}.0.{part}_proj.weight_scale_inv")].values()).concat();
    for (row, word) in packed.data.chunks(4).take(512).enumerate() {
        assert_eq!(
            word,
            [0, 1, 2, 3].map(|block| if block < 2 { (scales[row / 128 * 2 + block].log2() + 127.0) as u8 } else { 0 })
        );
    }
    work.converted("--scheme fp8-block --scales float");
    work.run("repack out refused --layout grouped-sm100").fails_with(&["convert --scales pow2"]);
    work.refuses("--scheme fp8-block --scales float --layout grouped-sm100", &["convert --scales pow2"]);
}

#[test]
fn convert_writes_in_one_pass_what_repack_does() {
    let work = Work::with(&wide());
    work.write_ids("data.jsonl", &[40; 4]);
    for scheme in ["mxfp4-fp8 --calibration data.jsonl", "fp8-channel"] {
        work.converted(&format!("--scheme {scheme}"));
        for layout in ["grouped-sm100 --ep 2 --tp 4", "stacked"] {
            repack(&work, &format!("out twice --layout {layout}"));
            work.convert(&format!("source once --overwrite --scheme {scheme} --layout {layout}"));
            let [once, twice] = ["once", "twice"].map(|folder| files_of(work.path(folder)));
            let tensors = |folder: &str| {
                once.keys()
                    .filter(|file| file.ends_with(".safetensors"))
                    .flat_map(|file| read_tensors(work.path(folder).join(file)))
                    .collect::<BTreeMap<_, _>>()
            };
            assert!(tensors("once").keys().any(|name| name.contains(".experts.")), "{scheme} {layout}");
            assert_eq!(once.contains_key("config.json"), layout == "stacked");
            assert!(
                tensors("once") == tensors("twice") && once.get("config.json") == twice.get("config.json"),
                "{scheme} {layout}"
            );
        }
    }
}

#[test]
fn inspect_and_verify_read_a_grouped_folder_and_every_copy_counts() {
    let work = Work::with(&Model::lively("gpt_oss"));
    work.write_ids("ids.jsonl", &[20]);
    work.converted("--scheme mxfp4");
    repack(&work, "out grouped --layout grouped --ep 2 --tp 4 --redundant 2");
    assert_eq!(work.run("inspect grouped --json").json()["layout"], "grouped");
    assert_eq!(work.verify("out grouped --text ids.jsonl")["mean_kl"], 0.0);
    let bias = |number| rank(&work, "grouped", number)[&format!("{EXPERTS}.w2_bias")].values();
    assert!(bias(0).iter().any(|&value| value != 0.0) && bias(1).iter().all(|&value| value == 0.0));

    // The first slot of the second group is a copy.
    let file = "grouped/ranks/rank-00002-of-00004.safetensors";
    let mut bytes = fs::read(work.path(file)).unwrap();
    bytes[4096] ^= 1;
    work.write(file, bytes);
    work.run("verify out grouped --text ids.jsonl").fails_with(&["rank-00002", "copy"]);
    fs::remove_file(work.path(file)).unwrap();
    work.run("inspect grouped").fails_with(&["rank-00002", "missing"]);
}

#[test]
fn stacks_are_named_for_their_engine_or_refused() {
    for (family, engine, outcome) in [
        ("mixtral", "vllm", Ok("block_sparse_moe.experts.w13_scale_inv")),
        ("qwen3_moe", "vllm", Ok("mlp.experts.gate_up_proj_scale_inv")),
        ("deepseek_v3", "sglang", Ok("mlp.experts.down_proj_scale")),
        ("deepseek_v3", "vllm", Err("one by one")),
        ("qwen3_moe", "sglang", Err("answer wrongly")),
        ("qwen3_moe", "transformers", Err("answer wrongly")),
        ("llama", "vllm", Err("no routed experts")),
    ] {
        let work = Work::with(&Model::of(family));
        work.converted("--scheme fp8-block");
        let run = work.run(&format!("repack out stacked --layout stacked --engine {engine}"));
        match outcome {
            Ok(name) => assert!(
                run.code == Some(0) && work.load("stacked").tensors.contains_key(&format!("model.layers.1.{name}")),
                "{run:?}"
            ),
            Err(words) => run.fails_with(&[words]),
        }
    }
    Work::with(&Model::of("gpt_oss")).run("repack source out --layout per-expert").fails_with(&["--layout stacked"]);
}

#[test]
fn another_tools_scales_and_extra_tensors_come_back_as_they_were() {
    let work = Work::with(&wide());
    let mut foreign = work.converted("--scheme fp8-block");
    for (_, scales) in foreign.tensors.iter_mut().filter(|(name, _)| name.ends_with("_scale_inv")) {
        *scales = Tensor::new(Dtype::BF16, &scales.shape, scales.values().into_iter().map(|scale| scale * 1.25));
    }
    foreign.add("model.layers.0.self_attn.o_proj.input_scale", &[1]);
    foreign.save(&work.path("foreign"));
    repack(&work, "foreign grouped --layout grouped --tp 2");
    repack(&work, "grouped back --layout per-expert");
    assert!(work.load("back") == foreign);
}

#[test]
fn loads_place_the_experts_and_give_sglang_its_map() {
    let work = Work::with(&wide());
    work.write(
        "loads.json",
        json!({"logical_count": [[[0, 0, 0, 0, 0], [40, 30, 10, 5, 5]], [[1, 1, 1, 1, 1], [0, 0, 0, 0, 10]]]})
            .to_string(),
    );
    let command = "source out --layout grouped --ep 2 --loads loads.json --redundant 1";
    let balance = repack(&work, command)["balance"].clone();
    // In order, the second layer's first rank has 80 of 100. With its third expert halved, 40 + 5 + 5 is half.
    assert!(balance["before"][1] == 1.6 && balance["after"][1] == 1.0, "{balance}");
    let map = read_json(work.path("out/expert-placement.json"));
    let slots: Vec<Vec<usize>> =
        serde_json::from_value(read_json(work.path("out/narrowcast-grouped.json"))["layers"][1]["slots"].clone())
            .unwrap();
    assert!(map.as_object().unwrap().len() == 1 && map["physical_to_logical_map"][1] == json!(slots.concat()));
    let first = &rank(&work, "out", 1)[&format!("{EXPERTS}.w2_weight")].data[..2 * 256 * 256];
    assert!(first == wide().tensors[&format!("{EXPERTS}.{}.down_proj.weight", slots[1][0])].data);

    work.write("loads.json", json!({"logical_count": [[1, 1, 1, 1, 9], [1, 1, 1, 1, 9]]}).to_string());
    work.run(&format!("repack {command}")).fails_with(&["loads differ"]);
    repack(&work, &command.replace(" out ", " mixed "));
    work.script("cp out/ranks/rank-00001* mixed/ranks").succeeds();
    work.run("inspect mixed").fails_with(&["rank-00001", "another rank or placement"]);
    work.write("loads.json", json!({"logical_count": [[1, 2]]}).to_string());
    work.run(&format!("repack {command}")).fails_with(&["loads.json", "[2, 5]"]);
    work.run("repack source other --layout grouped --ep 2 --loads loads.pt").fails_with(&["pickle", "torch.load"]);
}

/// NumPy and torchao made the vectors from the specification.
#[test]
fn the_conformance_vectors_are_what_is_written() {
    let work = Work::new();
    let vectors = repository("formats/vectors/layouts");
    let source = vectors.join("per-expert");
    for layout in ["grouped", "grouped-sm100", "grouped-sm100-deepgemm", "stacked"] {
        let flags = if layout == "stacked" { "" } else { "--ep 2 --tp 4" };
        repack(&work, &format!("'{}' out --layout {layout} {flags}", source.display()));
        let mut found = if layout == "stacked" { work.load("out").tensors } else { rank(&work, "out", 1) };
        found.retain(|name, _| name.contains("experts") && !name.ends_with(".padding"));
        assert!(found == read_tensors(vectors.join(format!("{layout}.safetensors"))), "{layout}");
    }
}
