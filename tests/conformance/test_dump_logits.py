"""The example that dumps an engine's logits, against transformers behind each engine's HTTP shapes."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import forward
import pytest
import torch
import transformers

SCRIPT = Path(__file__).parents[2] / "examples" / "dump_logits.py"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_dump_passes_against_its_source(tmp_path, narrowcast, engine):
    forward.save("qwen3", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)

    class Engine(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ids = body[{"/v1/completions": "prompt", "/generate": "input_ids"}[self.path]]
            rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).tolist()
            by_id = [{token: {"logprob": value} for token, value in enumerate(row)} for row in rows]
            ranked = [sorted(((value, token, None) for token, value in enumerate(row)), reverse=True) for row in rows]
            answers = {
                "vllm": {"choices": [{"prompt_logprobs": [None, *by_id]}]},
                "sglang": {"meta_info": {"input_top_logprobs": [None, *ranked]}},
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answers[engine]).encode())

    data, reference, served = (tmp_path / name for name in ("ids.jsonl", "reference.safetensors", "served.safetensors"))
    data.write_text('{"input_ids": [5, 9, 77, 3]}\n{"input_ids": [8, 1]}')
    narrowcast("reference", tmp_path / "model", "--text", data, "--out", reference, "--with-head")
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        subprocess.run([sys.executable, SCRIPT, engine, url, reference, served], check=True)
        server.shutdown()
    report = narrowcast("verify", reference, served)
    assert report["text"]["tokens"] == 6 and report["mean_kl"] < 1e-6
