//! The baseline, the two answers, and the limits on chats, on several texts and from the last release.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};

use crate::support::{Model, Work, count, distinct_cases, edit_json, engine_for};

const ARGUMENTS: &str = "source out --text ids.jsonl";
const WORDS: [&str; 12] = ["<user>", "<assistant>", "<end>", "a", "b", "c", "d", "e", "f", "g", "h", "i"];
const TEMPLATE: &str = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}";

fn prepared(model: &Model) -> Work {
    let work = Work::with(model);
    work.write_ids("ids.jsonl", &[128, 128, 64]);
    work
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

fn checks(report: &Value) -> Vec<&str> {
    report["failures"].as_array().unwrap().iter().map(|failure| failure["check"].as_str().unwrap()).collect()
}

#[test]
fn the_baseline_is_what_a_plain_conversion_measures() {
    for (case, scheme) in [("qwen3_moe", "mxfp4-fp8"), ("llama", "fp8-channel"), ("gpt_oss", "mxfp4")] {
        let work = prepared(&Model::lively(case));
        let mut plain = work.converted(&format!("--scheme {scheme}"));
        let of_plain = work.verify(ARGUMENTS);
        assert_eq!(of_plain["baseline"]["mean_kl"], of_plain["mean_kl"]);
        // It parts from the candidate before the first layer, in the last one, and at the head.
        for norm in ["model.embed_tokens.weight", "model.layers.1.input_layernorm.weight", "model.norm.weight"] {
            let original = plain.tensor(norm).clone();
            plain.tensor(norm).map(|_, value| value * 1.5);
            fs::remove_dir_all(work.path("out")).unwrap();
            plain.save(&work.path("out"));
            let report = work.verify(ARGUMENTS);
            assert!(report["mean_kl"] != of_plain["mean_kl"] && report["failures"][0]["tensor"] == norm);
            assert!(
                (number(&report["baseline"]["mean_kl"]) / number(&of_plain["mean_kl"]) - 1.0).abs() < 1e-4,
                "{case} {norm}"
            );
            *plain.tensor(norm) = original;
        }
    }
}

#[test]
fn sound_conversions_pass_against_a_reference_alone() {
    for case in distinct_cases() {
        let model = Model::lively(&case);
        let work = prepared(&model);
        work.run("reference source --text ids.jsonl --out reference.safetensors").succeeds();
        work.converted(&format!(
            "--scheme {} {}",
            if case == "gpt_oss" { "mxfp4" } else { "fp8-block" },
            engine_for(&model)
        ));
        let report = work.verify("reference.safetensors out");
        assert!(
            report["passed"] == true && report["baseline"]["kind"] == "simulated-rounding",
            "{case}: {}",
            report["failures"]
        );
    }
}

#[test]
fn a_coarser_format_in_a_finer_ones_clothes_fails() {
    let work = prepared(&Model::lively("llama"));
    work.convert("source coarse --scheme mxfp4");
    work.convert("coarse out --scheme fp8-block");
    assert!(checks(&work.verify(&format!("{ARGUMENTS} --max-tensor-error 1"))).contains(&"mean-kl"));
    work.run("reference source --text ids.jsonl --out reference.safetensors").succeeds();
    assert_eq!(checks(&work.verify("reference.safetensors out"))[0], "mean-kl");
    // The user's limits replace the baseline's.
    assert_eq!(work.verify(&format!("{ARGUMENTS} --max-tensor-error 1 --max-kl 1 --min-top1 0"))["passed"], true);
}

#[test]
fn slight_damage_to_a_tensor_is_named() {
    const DOWN: &str = "model.layers.1.mlp.down_proj.weight";
    let work = prepared(&Model::lively("llama"));
    let fails_with = |flags: &str, damage: &dyn Fn(&mut Model), cause: &str| {
        let mut candidate = work.converted(flags);
        assert_eq!(work.verify(ARGUMENTS)["failures"], json!([]));
        damage(&mut candidate);
        fs::remove_dir_all(work.path("out")).unwrap();
        candidate.save(&work.path("out"));
        let failure = work.verify(ARGUMENTS)["failures"][0].clone();
        assert!(failure["tensor"] == DOWN && failure["message"].as_str().unwrap().contains(cause), "{failure}");
    };
    let scale_by = |factor: f32| {
        move |model: &mut Model| model.tensor(&format!("{DOWN}_scale_inv")).map(|_, scale| scale * factor)
    };
    fails_with("--scheme fp8-block", &scale_by(1.02), "times its source");
    fails_with("--scheme fp8-block --calibration ids.jsonl", &scale_by(1.06), "times its source");
    let cut_short = |model: &mut Model| model.tensor(DOWN).data.iter_mut().for_each(|code| *code &= !1);
    fails_with("--scheme fp8-block", &cut_short, "times its source");
    let lose_groups = |model: &mut Model| {
        model.tensor(&format!("{DOWN}_packed")).data.chunks_mut(16).step_by(33).for_each(|group| group.fill(0))
    };
    fails_with("--scheme mxfp4", &lose_groups, "zeros in the place");
    fails_with("--scheme mxfp4 --calibration ids.jsonl", &lose_groups, "zeros in the place");
    let raise = |step: usize| {
        move |model: &mut Model| {
            model.tensor(&format!("{DOWN}_scale")).data.iter_mut().step_by(step).for_each(|exponent| *exponent += 1)
        }
    };
    fails_with("--scheme mxfp4", &raise(usize::MAX), "row 0 from column 0");
    fails_with("--scheme mxfp4 --calibration ids.jsonl", &raise(67), "of its groups");
}

#[test]
fn a_calibration_passes_where_one_channel_dwarfs_the_rest() {
    for factor in [1000.0, 0.001] {
        let mut model = Model::lively("qwen3");
        let width = model.tensor("model.layers.0.mlp.down_proj.weight").shape[1];
        model
            .tensor("model.layers.0.mlp.up_proj.weight")
            .map(|at, value| if at / 256 == 7 { value * factor } else { value });
        model
            .tensor("model.layers.0.mlp.down_proj.weight")
            .map(|at, value| if at % width == 7 { value / factor } else { value });
        let work = prepared(&model);
        work.write_ids("data.jsonl", &[128; 10]);
        assert_eq!(
            work.convert("source out --scheme mxfp4 --calibration data.jsonl")["calibration"]["held_out"]["rejected"],
            false
        );
        assert_eq!(work.verify(ARGUMENTS)["failures"], json!([]), "{factor}");
    }
}

/// The source's greedy continuation of some ids, by its logits.
fn greedy(work: &Work, ids: &[usize]) -> usize {
    work.write("greedy.jsonl", json!({"input_ids": ids}).to_string());
    let logits = work.logits("source --text greedy.jsonl")["logits.0"].values();
    let last = &logits[logits.len() - logits.len() / ids.len()..];
    (0..last.len()).max_by(|&left, &right| last[left].total_cmp(&last[right])).unwrap()
}

#[test]
fn the_assistants_turns_are_scored_apart() {
    let work = prepared(&Model::lively("llama"));
    // The words are named after what the source says, so that its greedy decoding gives the first chat's turn.
    let mut words = Vec::from_iter((1..128).map(|id| format!("w{id}")));
    let prompt = (3..128).map(|first| vec![1, first, 2]).find(|prompt| {
        let said = greedy(&work, prompt);
        let end = greedy(&work, &[&prompt[..], &[said]].concat());
        said > 2 && end > 2 && said != end && prompt[1] != end
    });
    let prompt = prompt.unwrap();
    let said = greedy(&work, &prompt);
    let end = greedy(&work, &[&prompt[..], &[said]].concat());
    for (id, word) in [(1, "<user>"), (2, "<assistant>"), (end, "<end>")] {
        words[id - 1] = word.to_owned();
    }
    work.add_tokenizer("source", &Vec::from_iter(words.iter().map(String::as_str)));
    work.write(
        "source/chat_template.jinja",
        "{% for m in messages %}<{{ m.role }}> {{ m.content }} {{ '<end> ' if m.role == 'assistant' }}{% endfor %}",
    );
    let chat = |answer: &str| json!({"messages": [{"role": "user", "content": words[prompt[1] - 1]}, {"role": "assistant", "content": answer}]});
    work.write("chats.jsonl", format!("{}\n{}", chat(&words[said - 1]), chat("? ? ?")));

    let own = work.verify("source source --text chats.jsonl")["assistant"].clone();
    assert_eq!(
        ["tokens", "turns", "reproduced", "source_reproduced", "same_as_source"].map(|key| count(&own[key])),
        [6, 2, 1, 1, 2]
    );
    work.converted("--scheme mxfp4");
    let report = work.verify("source out --text chats.jsonl");
    let weighted = 6.0 * number(&report["assistant"]["mean_kl"]) + 6.0 * number(&report["assistant"]["prompt_kl"]);
    assert!(
        (weighted / 12.0 / number(&report["mean_kl"]) - 1.0).abs() < 1e-9
            && report["warnings"].to_string().contains("too few tokens")
    );
    for limit in ["--min-reproduced 0.6", "--max-assistant-kl 1e-9"] {
        assert_eq!(checks(&work.verify(&format!("source out --text chats.jsonl {limit}"))), ["assistant"]);
        work.run(&format!("verify {ARGUMENTS} {limit}")).fails_with(&["need chats"]);
    }
    assert_eq!(work.verify("source source --text chats.jsonl --min-reproduced 0.5")["passed"], true);
}

#[test]
fn repeated_chats_are_no_new_evidence() {
    let work = prepared(&Model::lively("llama"));
    work.add_tokenizer("source", &WORDS);
    work.write("source/chat_template.jinja", TEMPLATE);
    work.converted("--scheme mxfp4");
    let chat =
        json!({"messages": [{"role": "user", "content": "a b c a"}, {"role": "assistant", "content": "d e f g h i"}]});
    let [once, often] = [1, 20].map(|copies| {
        work.write("chats.jsonl", format!("{chat}\n").repeat(copies));
        work.verify("source out --text chats.jsonl")
    });
    assert!((number(&often["kl_standard_error"]) / number(&once["kl_standard_error"]) - 1.0).abs() < 1e-3);
    let listed = often["worst_tokens"].as_array().unwrap();
    let last_words: HashSet<_> =
        listed.iter().map(|token| token["context"].as_str().unwrap().rsplit(' ').next()).collect();
    assert!(listed.len() == 10 && last_words.len() == 10);
}

#[test]
fn a_calibrations_own_check_leaves_out_what_it_has_seen() {
    let work = prepared(&Model::lively("llama"));
    let record = |own: usize| {
        format!("{}\n", json!({"input_ids": Vec::from_iter((0..40).chain((0..10).map(|at| 40 + own + at % 8 * 10)))}))
    };
    work.write("data.jsonl", String::from_iter((0..10).map(record)));
    let held_out =
        work.convert("source out --scheme mxfp4 --calibration data.jsonl")["calibration"]["held_out"].clone();
    assert_eq!(["sequences", "tokens", "repeated_tokens"].map(|key| count(&held_out[key])), [2, 20, 80]);

    work.write("data.jsonl", record(0).repeat(10));
    let report = work.convert("source same --scheme mxfp4 --calibration data.jsonl");
    assert!(report["calibration"]["held_out"].is_null() && report["warnings"].to_string().contains("repeats the rest"));
}

#[test]
fn each_text_is_held_to_each_limit() {
    let work = prepared(&Model::lively("llama"));
    work.write_ids("more.jsonl", &[40]);
    work.converted("--scheme mxfp4");
    let both = format!("{ARGUMENTS} --text more.jsonl");
    let report = work.verify(&both);
    assert!(report["passed"] == true && report["text"]["tokens"] == 360 && report["loss"]["summary"].is_string());
    let alone = [ARGUMENTS, "source out --text more.jsonl"].map(|arguments| work.verify(arguments));
    let of_each = |figure: fn(&Value) -> f64| alone.each_ref().map(figure);
    let figures = [
        ("--max-kl", "mean-kl", of_each(|text| number(&text["mean_kl"]))),
        ("--max-p99-kl", "tail", of_each(|text| number(&text["kl_percentiles"]["p99"]))),
        (
            "--max-perplexity-ratio",
            "perplexity",
            of_each(|text| number(&text["perplexity"]) / number(&text["source_perplexity"])),
        ),
    ];
    for (flag, check, [first, second]) in figures {
        let worst = first.max(second);
        let failures = work.verify(&format!("{both} {flag} {}", worst * 0.999))["failures"].clone();
        let name = if first > second { "ids.jsonl" } else { "more.jsonl" };
        assert!(failures[0]["check"] == check && failures[0]["message"].as_str().unwrap().contains(name), "{failures}");
        assert_eq!(work.verify(&format!("{both} {flag} {}", worst * 1.001))["passed"], true);
    }
}

#[test]
fn a_release_is_held_to_the_last_one() {
    let work = prepared(&Model::lively("llama"));
    work.convert("source fine --scheme fp8-block");
    work.convert("source coarse --scheme mxfp4");
    for name in ["fine", "coarse"] {
        work.run(&format!("verify source {name} --text ids.jsonl --json > {name}.json")).succeeds();
    }
    let against = |candidate: &str, last: &str| {
        work.verify(&format!("source {candidate} --text ids.jsonl --previous {last}.json"))
    };
    assert_eq!(checks(&against("coarse", "fine")), ["previous"]);
    assert!(against("coarse", "coarse")["passed"] == true && against("fine", "coarse")["passed"] == true);
    // The first release's reports have no list of texts.
    edit_json(work.path("fine.json"), |report| {
        report.as_object_mut().unwrap().retain(|key, _| key != "texts" && key != "served_as")
    });
    assert_eq!(checks(&against("coarse", "fine")), ["previous"]);

    let refuses = |flags: &str, cause: &str| {
        work.run(&format!("verify source fine --text ids.jsonl {flags}")).fails_with(&[cause])
    };
    refuses("--previous coarse.json --sequences 2", "no figures for");
    refuses("--previous coarse.json --activations=false", "other rounding");
    refuses("--previous coarse.json --gpu a100", "other rounding");
    refuses("--previous ids.jsonl", "not a report");
    edit_json(work.path("coarse.json"), |report| report["passed"] = false.into());
    refuses("--previous coarse.json", "failed");
}
