"""The default gate on trained models: it passes sound conversions, ours and llm-compressor's, and fails damaged ones.

NARROWCAST_KEEP names a folder in which the conversions stay for the next run.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import fine_tune
import pytest
import torch
from damages import DAMAGES, Candidate
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

MODELS = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
FP8 = {"smollm": "fp8-channel", "granite": "fp8-block"}
FEW_TOKENS = ["--sequences", "2", "--length", "64"]


def narrowcast(*arguments):
    done = subprocess.run([os.environ["NARROWCAST"], *arguments, "--json"], capture_output=True, text=True)
    assert done.returncode != 2, done.stderr
    return json.loads(done.stdout)


class Workshop:
    """Makes each model and text once."""

    def __init__(self, folder):
        self.folder = folder
        self.calibration_chats = fine_tune.write_chats(folder / "calibration.jsonl", 136, seed=1)
        self.chats = fine_tune.write_chats(folder / "chats.jsonl", 16, seed=2)
        self.four_chats = fine_tune.write_chats(folder / "four-chats.jsonl", 4, seed=3)

    def made(self, name, make):
        if not (self.folder / name).exists():
            make(self.folder / f"{name}.new")
            (self.folder / f"{name}.new").rename(self.folder / name)
        return self.folder / name

    def source(self, model):
        cached = snapshot_download(MODELS[model], allow_patterns=["*.json", "*.safetensors", "*.txt"])
        return self.made(model, lambda to: shutil.copytree(cached, to))

    def converted(self, name, source, *flags):
        return self.made(name, lambda to: narrowcast("convert", source, to, *flags))

    def ours(self, model, conversion):
        flags = {
            "fp8": ["--scheme", FP8[model], "--kv-scales", "--method", "rtn", "--sequences", "4"],
            "mxfp4": ["--scheme", "mxfp4"],
            "nvfp4": ["--scheme", "nvfp4"],
            "int4": ["--scheme", "int4"],
            "calibrated": ["--scheme", "mxfp4", "--method", "gptq", "--sequences", "16"],
        }
        return self.converted(f"{model}-{conversion}", self.source(model), *flags[conversion])

    def peers(self, model, scheme, calibrated):
        def make(to):
            from datasets import Dataset
            from llmcompressor import oneshot
            from llmcompressor.modifiers.gptq import GPTQModifier
            from llmcompressor.modifiers.quantization import QuantizationModifier
            from transformers import AutoModelForCausalLM, AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self.source(model))
            loaded = AutoModelForCausalLM.from_pretrained(self.source(model), dtype="auto")
            # Granite's experts are stacked, and llm-compressor then quantizes its attention alone.
            recipe = (GPTQModifier if calibrated else QuantizationModifier)(
                targets="re:.*(self_attn|mlp)[.].*_proj$", scheme=scheme
            )
            text = Path(__file__).parents[2] / "crates/text/builtin/calibration.jsonl"
            records = [json.loads(line) for line in text.read_text().splitlines()]
            rows = [dict(tokenizer(record["text"][:2000])) for record in records if "text" in record][:12]
            data = {"dataset": Dataset.from_list(rows), "num_calibration_samples": len(rows)} if calibrated else {}
            oneshot(loaded, processor=tokenizer, recipe=recipe, **data)
            loaded.save_pretrained(to, save_compressed=True)
            tokenizer.save_pretrained(to)

        return self.made(f"{model}-peer-{scheme}-{'gptq' if calibrated else 'rtn'}", make)

    def fine_tune(self):
        return self.made("fine-tune", lambda to: fine_tune.train(MODELS["smollm"], to))

    def tuned(self, name, base, *flags):
        return self.converted(f"tuned-{name}", base, "--adapter", self.fine_tune() / "adapter", *flags)


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    folder = Path(os.environ.get("NARROWCAST_KEEP") or tmp_path_factory.mktemp("gate"))
    folder.mkdir(exist_ok=True)
    return Workshop(folder)


def assert_passes_on_prose_and_chats(workshop, source, candidate):
    for flags in (["--sequences", "8"], ["--text", workshop.four_chats]):
        report = narrowcast("verify", source, candidate, *flags)
        print(candidate.name, [report["mean_kl"], report["baseline"]["mean_kl"], report["limits"]["max_kl"]])
        assert report["failures"] == []


@pytest.mark.parametrize("conversion", ["fp8", "mxfp4", "nvfp4", "int4", "calibrated"])
@pytest.mark.parametrize("model", MODELS)
def test_our_conversions_pass(workshop, model, conversion):
    assert_passes_on_prose_and_chats(workshop, workshop.source(model), workshop.ours(model, conversion))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"])
@pytest.mark.parametrize("model", MODELS)
def test_llm_compressors_conversions_pass(workshop, model, scheme, calibrated):
    assert_passes_on_prose_and_chats(workshop, workshop.source(model), workshop.peers(model, scheme, calibrated))


@pytest.mark.parametrize("rule", ["FLOOR", "RCEIL"])
def test_other_rules_for_mxfp4_scales_pass(workshop, rule):
    """The first is the OCP specification's own, and the second is cuBLAS's."""

    def make(to):
        shutil.copytree(workshop.ours("smollm", "mxfp4"), to, ignore=shutil.ignore_patterns("narrowcast.json"))
        (shard,) = to.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name, weight in load_file(workshop.source("smollm") / "model.safetensors").items():
            if f"{name}_packed" in tensors:
                scales, codes = to_mx(weight, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[rule])
                tensors[f"{name}_packed"][:] = codes.view(torch.uint8)
                tensors[f"{name}_scale"][:] = scales.view(torch.uint8)
        save_file(tensors, shard, {"format": "pt"})

    assert_passes_on_prose_and_chats(workshop, workshop.source("smollm"), workshop.made(f"smollm-{rule}", make))


def test_a_conversion_by_way_of_another_format_passes(workshop):
    twice = workshop.converted("smollm-twice", workshop.ours("smollm", "fp8"), "--scheme", "mxfp4")
    assert_passes_on_prose_and_chats(workshop, workshop.source("smollm"), twice)


def test_a_calibration_of_a_model_with_one_huge_channel_passes(workshop):
    def make(to):
        shutil.copytree(workshop.source("smollm"), to)
        tensors = load_file(to / "model.safetensors")
        for layer in (0, 11, 29):
            tensors[f"model.layers.{layer}.mlp.up_proj.weight"][7] *= 1000
            tensors[f"model.layers.{layer}.mlp.down_proj.weight"][:, 7] /= 1000
        save_file(tensors, to / "model.safetensors", {"format": "pt"})

    source = workshop.made("uneven", make)
    flags = ["--scheme", "mxfp4", "--method", "gptq", "--sequences", "8"]
    assert_passes_on_prose_and_chats(workshop, source, workshop.converted("uneven-calibrated", source, *flags))


@pytest.mark.parametrize("name", DAMAGES)
@pytest.mark.parametrize("model", MODELS)
def test_damage_fails_with_its_cause(workshop, model, name):
    damage = DAMAGES[name]
    candidate = Candidate(workshop.ours(model, damage.conversion))
    try:
        # The manifest's hashes would give any damage away.
        candidate.put("narrowcast.json", None)
        damage.apply(candidate)
        report = narrowcast("verify", workshop.source(model), candidate.folder, *FEW_TOKENS)
    finally:
        candidate.restore()
    assert any(re.search(damage.cause, failure["message"]) for failure in report["failures"]), report["failures"][:3]


def verify_tuned(workshop, base, candidate):
    report = narrowcast(
        "verify", base, candidate, "--adapter", workshop.fine_tune() / "adapter", "--text", workshop.chats
    )
    print(candidate.name, {key: report[key] for key in ("mean_kl", "update_kept", "base_kl", "base", "assistant")})
    return report


@pytest.mark.parametrize("conversion", ["fp8", "mxfp4", "calibrated"])
def test_the_bases_conversion_is_no_conversion_of_the_fine_tune(workshop, conversion):
    base, candidate = workshop.source("smollm"), workshop.ours("smollm", conversion)
    report = verify_tuned(workshop, base, candidate)
    assert report["failures"][0]["check"] == "update" and abs(report["update_kept"]) < 0.2
    merged = workshop.fine_tune() / "merged"
    assert narrowcast("verify", merged, candidate, "--base", base, *FEW_TOKENS)["failures"][0]["check"] == "update"
    # Without a base, a calibration is as near as a sound one on text that the fine-tune was not for.
    for flags in [["--text", workshop.four_chats]] + [["--sequences", "8"]] * (conversion != "calibrated"):
        report = narrowcast("verify", merged, candidate, *flags)
        print(conversion, [report["mean_kl"], report["baseline"]["mean_kl"], report["limits"]["max_kl"]])
        assert not report["passed"]


def test_the_update_survives(workshop):
    base = workshop.source("smollm")
    calibrated = ["--scheme", "mxfp4", "--calibration", workshop.calibration_chats]
    assert verify_tuned(workshop, base, workshop.tuned("mxfp4", base, "--scheme", "mxfp4"))["passed"]
    for name, flags in [("fp8", ["--scheme", "fp8-channel"]), ("calibrated", calibrated)]:
        report = verify_tuned(workshop, base, workshop.tuned(name, base, *flags))
        assert report["passed"] and report["update_kept"] >= 0.9


def test_calibration_carries_an_update_that_rounding_loses(workshop):
    base = workshop.ours("smollm", "mxfp4")
    adapter = workshop.fine_tune() / "adapter"
    plain = narrowcast(
        "convert", base, workshop.folder / "on-grid", "--adapter", adapter, "--scheme", "mxfp4", "--overwrite"
    )
    assert any("update is lost" in warning for warning in plain["warnings"])
    assert verify_tuned(workshop, base, workshop.folder / "on-grid")["failures"][0]["check"] == "update"
    calibrated = workshop.tuned(
        "on-grid-calibrated", base, "--scheme", "mxfp4", "--calibration", workshop.calibration_chats
    )
    report = verify_tuned(workshop, base, calibrated)
    assert report["passed"] and report["update_kept"] >= 0.9
