"""`verify` of a server, against transformers behind each engine's own requests and replies."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

TEXT = ["--sequences", "6", "--length", "256"]


@contextlib.contextmanager
def serving(model, engine):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path == "/v1/models"
            self.answer(engine.ask("models"))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt, count = engine.ask("read", path=self.path, body=body)
            with torch.no_grad():
                logprobs = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
            rows = []
            for row, token in zip(logprobs, prompt[1:], strict=True):
                values, ids = row.topk(count)
                rank = int((row >= row[token]).sum())
                rows.append({"ids": ids.tolist(), "values": values.tolist(), "next": row[token].item(), "rank": rank})
            self.answer(engine.ask("reply", prompt=prompt, rows=rows))

        def answer(self, document):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("scheme", ["fp8-channel", "mxfp4"])
def test_a_server_has_the_divergence_of_its_checkpoint(tmp_path, probe, report_of, scheme):
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    report_of("convert", source, tmp_path / "out", "--scheme", scheme)
    report_of("convert", tmp_path / "out", tmp_path / "decoded", "--scheme", "bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoded", dtype=torch.float32)
    exact = report_of("verify", source, tmp_path / "decoded", *TEXT)
    for engine in ("vllm", "sglang"):
        with serving(model, probe(f"{engine}_server")) as url:
            report = report_of("verify", source, url, *TEXT)
        print(scheme, engine, exact["text"]["tokens"], exact["mean_kl"], report["mean_kl"], report["server"])
        assert report["passed"] and report["mean_kl"] == pytest.approx(exact["mean_kl"], rel=0.1)
        assert report["top1"] == pytest.approx(exact["top1"], abs=0.002)
        assert report["perplexity"] == pytest.approx(exact["perplexity"], rel=1e-3)
