//! `verify` against a mock of each engine's server. `tests/conformance/engines/test_server.py` holds the shapes against
//! the engines' own classes, and the estimate against a trained model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Request, Response, Server};

use crate::support::{Model, Tensor, Work};

const TEXT: &str = "--text ids.jsonl";
const KEY: &str = "Bearer secret";

type Change = fn(&mut Vec<Vec<(usize, f64)>>);

/// It answers from a logits file, and only to the key.
struct Mock(Arc<Server>);

impl Mock {
    fn serve(engine: &'static str, logits: BTreeMap<String, Tensor>, change: Change) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let listener = server.clone();
        thread::spawn(move || {
            for mut request in listener.incoming_requests() {
                let has_key = request.headers().iter().any(|header| header.value == KEY);
                let reply = if has_key { answer(engine, &logits, change, &mut request) } else { json!("Unauthorized") };
                request
                    .respond(Response::from_string(reply.to_string()).with_status_code(if has_key { 200 } else { 401 }))
                    .ok();
            }
        });
        Self(server)
    }

    fn url(&self) -> String {
        format!("http://{}", self.0.server_addr())
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.0.unblock();
    }
}

fn answer(engine: &str, logits: &BTreeMap<String, Tensor>, change: Change, request: &mut Request) -> Value {
    if request.url() == "/v1/models" {
        return json!({"data": [{"id": "served", "owned_by": engine, "root": "/models/out"}]});
    }
    let body: Value = serde_json::from_reader(request.as_reader()).unwrap();
    let (prompt, count) = match (engine, request.url()) {
        ("vllm", "/v1/completions") => (&body["prompt"], &body["prompt_logprobs"]),
        ("sglang", "/generate") => (&body["input_ids"], &body["top_logprobs_num"]),
        other => panic!("{other:?}"),
    };
    let prompt: Vec<usize> = serde_json::from_value(prompt.clone()).unwrap();
    let count = count.as_u64().unwrap() as usize;
    let is_sequence =
        |(name, tensor): &(&String, &Tensor)| name.starts_with("logits") && tensor.shape[0] + 1 == prompt.len();
    let (_, tensor) = logits.iter().find(is_sequence).unwrap();
    let mut rows = Vec::from_iter(tensor.values().chunks(tensor.shape[1]).map(ranked));
    change(&mut rows);

    let mut own = vec![json!([null, prompt[0], null])];
    let mut listed = vec![Value::Null];
    for (row, &next) in rows.iter().zip(&prompt[1..]) {
        let of_next = row.iter().find(|(id, _)| *id == next).unwrap();
        own.push(json!([of_next.1, next, null]));
        listed.push(match engine {
            "vllm" => [of_next]
                .into_iter()
                .chain(&row[..count])
                .map(|(id, logprob)| (id.to_string(), json!({"logprob": logprob})))
                .collect(),
            _ => row[..count].iter().map(|(id, logprob)| json!([logprob, id, null])).collect(),
        });
    }
    match engine {
        "vllm" => json!({"choices": [{"prompt_logprobs": listed}]}),
        _ => json!({"meta_info": {"input_token_logprobs": own, "input_top_logprobs": listed}}),
    }
}

/// Each token's log-probability, from the likeliest on.
fn ranked(logits: &[f32]) -> Vec<(usize, f64)> {
    let normalizer = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let mut row = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit) - normalizer).enumerate());
    row.sort_by(|left, right| right.1.total_cmp(&left.1));
    row
}

fn prepared() -> (Work, BTreeMap<String, Tensor>) {
    let mut work = Work::with(&Model::lively("llama"));
    work.environment.push(("NARROWCAST_API_KEY", "secret".into()));
    work.write_ids("ids.jsonl", &[90, 70]);
    work.convert("source out --scheme mxfp4");
    let logits = work.logits(&format!("out {TEXT}"));
    (work, logits)
}

#[test]
fn a_server_gives_the_figures_of_its_checkpoint() {
    let (work, logits) = prepared();
    let exact = work.verify(&format!("source out {TEXT} --activations=false"));
    work.write("exact.json", exact.to_string());
    let figure = |value: &Value| value.as_f64().unwrap();
    let is_near =
        |report: &Value, key: &str, share: f64| (figure(&report[key]) / figure(&exact[key]) - 1.0).abs() < share;
    for engine in ["vllm", "sglang"] {
        let mock = Mock::serve(engine, logits.clone(), |_| {});
        let whole = work.verify(&format!("source {}/v1/ {TEXT} --top-logprobs 1000", mock.url()));
        assert!(is_near(&whole, "mean_kl", 1e-3) && figure(&whole["server"]["covered_mass"]) > 0.9999, "{whole}");

        let report = work.verify(&format!("source {} {TEXT} --previous exact.json", mock.url()));
        assert!(report["passed"] == true && report["top1"] == exact["top1"], "{report}");
        assert!(is_near(&report, "perplexity", 1e-4) && is_near(&report, "mean_kl", 0.1), "{report}");
        let server = &report["server"];
        assert!(server["top_logprobs"] == 20 && figure(&server["covered_mass"]) < 0.99, "{server}");
        assert!(figure(&server["least_kl"]) < figure(&exact["mean_kl"]));
    }
}

#[test]
fn a_server_that_answers_wrongly_fails() {
    let (work, logits) = prepared();
    let shifted: Change = |rows| rows.rotate_left(1);
    let not_a_number: Change = |rows| rows[3][2].1 = f64::NAN;
    for change in [shifted, not_a_number] {
        let mock = Mock::serve("sglang", logits.clone(), change);
        assert_eq!(work.verify(&format!("source {} {TEXT}", mock.url()))["failures"][0]["check"], "mean-kl");
    }
}

#[test]
fn a_server_that_cannot_be_judged_is_an_error() {
    let (mut work, logits) = prepared();
    let raw_logits: Change = |rows| rows.iter_mut().flatten().for_each(|(_, value)| *value += 3.0);
    let truncated: Change = |rows| rows.truncate(9);
    let other_vocabulary: Change = |rows| rows[0].insert(0, (1 << 20, -1.0));
    for (change, words) in
        [(raw_logits, "--logprobs-mode"), (truncated, "9 of 90"), (other_vocabulary, "its own source")]
    {
        let mock = Mock::serve("vllm", logits.clone(), change);
        work.run(&format!("verify source {} {TEXT}", mock.url())).fails_with(&[words]);
    }
    let mock = Mock::serve("vllm", logits, |_| {});
    work.run(&format!("verify source {} --served-model other", mock.url())).fails_with(&["serves \"served\""]);
    work.run("verify source out --top-logprobs 50").fails_with(&["for a server"]);
    let run = work.run(&format!("verify source {}", mock.url().replace("//", "//user:password@")));
    assert!(!run.stderr.contains("password"));
    run.fails_with(&["NARROWCAST_API_KEY"]);

    work.environment = vec![("HF_TOKEN", "secret".into()), ("OPENAI_API_KEY", "secret".into())];
    work.run(&format!("verify source {}", mock.url())).fails_with(&["401", "NARROWCAST_API_KEY"]);
}
