"""vLLM's own forward pass on trained models, against `verify` with the same rounding of inputs."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from test_real_models import GRANITE, SMOLLM

TEXT = Path(__file__).parents[3] / "crates/text/builtin/evaluation.jsonl"
SEQUENCES = 4
LENGTH = 128
# Triton's interpreter is slow, so the mixture is cut to its first layers, and SmolLM2 too for INT4 and NVFP4.
FIRST_LAYERS = 3
MAX_GAP = 0.15


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For each model, its folder and a file of tokens."""
    models = {}
    for name, repository in [("smollm", SMOLLM), ("smollm-start", SMOLLM), ("granite", GRANITE)]:
        published = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
        folder = tmp_path_factory.mktemp(name)
        config = json.loads((published / "config.json").read_text())
        if name != "smollm":
            config["num_hidden_layers"] = FIRST_LAYERS
            tensors = load_file(published / "model.safetensors").items()
            kept = {
                key: value for key, value in tensors if "layers" not in key or int(key.split(".")[2]) < FIRST_LAYERS
            }
            save_file(kept, folder / "model.safetensors", {"format": "pt"})
        else:
            shutil.copy(published / "model.safetensors", folder)
        (folder / "config.json").write_text(json.dumps(config))

        tokenizer = transformers.AutoTokenizer.from_pretrained(published)
        texts = [record["text"] for record in map(json.loads, TEXT.read_text().splitlines()) if "text" in record]
        records = [json.dumps({"input_ids": tokenizer(text)["input_ids"][:LENGTH]}) for text in texts[:SEQUENCES]]
        ids = tmp_path_factory.mktemp("ids") / "ids.jsonl"
        ids.write_text("\n".join(records))
        models[name] = folder, ids
    return models


# SmolLM2's widths rule out FP8 blocks, and it has no experts.
@pytest.mark.parametrize(
    ("model", "scheme", "gpu"),
    [
        ("smollm", "fp8-channel", "h100"),
        ("smollm", "mxfp4", "h100"),
        ("smollm", "mxfp4", "a100"),
        ("smollm-start", "int4", "h100"),
        ("smollm-start", "nvfp4", "b200"),
        ("granite", "fp8-block", "h100"),
        ("granite", "fp8-channel", "h100"),
        ("granite", "mxfp4", "h100"),
        ("granite", "mxfp4", "a100"),
        ("granite", "mxfp4-fp8", "h100"),
    ],
)
def test_verify_predicts_vllms_divergence(tmp_path, probe, report_of, trained, model, scheme, gpu):
    source, ids = trained[model]
    out = tmp_path / "out"
    logits = tmp_path / "logits.safetensors"
    # vLLM has no kernel for NVFP4 with unquantized inputs that runs on a CPU.
    measuring = ["--quantize-inputs", "--method", "rtn", "--calibration", ids] if scheme == "nvfp4" else []
    report_of("convert", source, out, "--scheme", scheme, *measuring)
    probe("vllm_forward").ask("logits", folder=out, ids=ids, out=logits, rounds_mxfp4_inputs=gpu == "h100")
    served = report_of("verify", source, logits)["mean_kl"]
    predicted = report_of("verify", source, out, "--text", ids, "--gpu", gpu)["mean_kl"]
    print(f"{model} {scheme} {gpu}: KL {served:.4f} in vLLM, {predicted:.4f} by verify")
    assert abs(served / predicted - 1) < MAX_GAP
