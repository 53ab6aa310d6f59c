"""vLLM's own choice of kernels and the parameters that it allocates, on each generation of GPU."""

import json
import shutil

import pytest
import tiny
from client import USABLE, EngineError

GPUS = ["a100", "l40s", "h100", "b200", "rtx5090", "mi300x", "mi355x"]
SCHEMES = ["fp8-block", "fp8-channel", "mxfp4", "mxfp4-fp8", "nvfp4", "nvfp4-fp8", "int4"]
# The first of these that a kernel's class has in its name tells its library.
LIBRARIES = {
    "Emulation": "emulation",
    "DeepGemm": "DeepGEMM",
    "DeepGEMM": "DeepGEMM",
    "Cutlass": "CUTLASS",
    "TrtLlm": "TensorRT-LLM",
    "FlashInfer": "FlashInfer",
    "Humming": "Humming",
    "Machete": "Machete",
    "Marlin": "Marlin",
    "Triton": "Triton",
    "Torch": "PyTorch",
}
# The cache's scales, and the types of a few vectors, are not counted.
UNCOUNTED_BYTES = 1024


def libraries(classes):
    return {next(library for word, library in LIBRARIES.items() if word in name) for name in classes}


def check(probe, report_of, gpu, folder, ranks):
    setup = report_of("capacity", folder, "--gpu", gpu, "--context", 128, *ranks.split())["setup"]
    case = (folder, ranks, setup["reason"])
    if setup["status"] not in USABLE:
        return setup
    built = probe("vllm", gpu).ask("build", command=setup["command"])
    for kind, is_experts in [("dense", False), ("experts", True)]:
        expected = {kernel["kernel"] for kernel in setup["kernels"] if kernel["experts"] == is_experts}
        assert libraries(built[kind]) == expected, case
    if "gemma3" not in json.loads((folder / "config.json").read_text())["model_type"]:
        assert abs(built["bytes"] - setup["rank_weight_bytes"]) < UNCOUNTED_BYTES, case
    return setup


@pytest.mark.parametrize("gpu", GPUS)
class TestOnEachGpu:
    def test_every_family_and_scheme(self, probe, report_of, output, gpu):
        for family in tiny.FAMILIES:
            for folder, _ in filter(None, (output(family, "--scheme", scheme) for scheme in SCHEMES)):
                if check(probe, report_of, gpu, folder, "--tp 1")["status"] not in USABLE:
                    with pytest.raises(EngineError, match="attention backend|Marlin FP4 not available"):
                        probe("vllm", gpu).ask("build", command=f"vllm serve {folder}")

    def test_the_cache_of_every_family(self, probe, report_of, output, gpu):
        for family in tiny.FAMILIES if gpu == "h100" else ():
            folder, _ = output(family, "--scheme", "bf16")
            report = report_of("capacity", folder, "--context", 256, "--tp", 1)
            layers = probe("vllm", gpu).ask("cache", command=f"vllm serve {folder} --block-size 256")
            # Compressors' unfinished runs are in F32, and are not counted.
            paged = [layer for layer in layers if layer["dtype"] not in ("None", "torch.float32")]
            states = sum(layer["bytes"] for layer in layers if layer["manager"] == "MambaManager")
            linear = sum(kind["bytes_per_request"][0] for kind in report["caches"] if kind["kind"] == "linear")
            assert states == linear, family
            expected = 0
            for kind in report["caches"]:
                is_fp8 = kind["kind"] == "indexer" or family == "deepseek_v4"
                is_windowed = kind["kind"] == "compressed"
                expected += kind["bytes_per_request"][1] + 128 * 584 * kind["layers"] if is_windowed else 0
                expected += 0 if is_windowed else 256 * kind["bytes_per_token"][is_fp8]
            assert sum(layer["bytes"] * 256 // layer["tokens"] for layer in paged) == expected, family

    def test_slices_of_experts(self, probe, report_of, output, gpu):
        for scheme in SCHEMES:
            folder, _ = output("qwen3_moe", "--scheme", scheme)
            for ranks in ("--tp 2", "--tp 4", "--ep 2", "--ep 2 --redundant 2"):
                assert check(probe, report_of, gpu, folder, ranks)["status"] in USABLE

    def test_a_flag_is_printed_only_where_it_changes_the_kernel(self, probe, report_of, output, gpu):
        for scheme, ranks in [("mxfp4", 1), ("fp8-block", 2)]:
            folder, _ = output("qwen3_moe", "--scheme", scheme)
            command = report_of("capacity", folder, "--gpu", gpu, "--tp", ranks)["setup"]["command"]
            if "-backend marlin" in command:
                bare = command.replace("--linear-backend marlin", "").replace("--moe-backend marlin", "")
                try:
                    assert probe("vllm", gpu).ask("build", command=bare)["dense"] == ["FlashInferMxFp4LinearKernel"]
                except EngineError as error:
                    assert scheme == "fp8-block" and "backend" in str(error)

    def test_mxfp4_beside_fp8_linears(self, tmp_path, probe, report_of, source, gpu):
        (tmp_path / "recipe.toml").write_text('scheme = "fp8-block"\n[[rules]]\nscheme = "mxfp4"\nroles = "mlp"')
        report_of("convert", source("qwen3"), tmp_path / "out", "--recipe", tmp_path / "recipe.toml")
        assert check(probe, report_of, gpu, tmp_path / "out", "--tp 1")["status"] in USABLE

    def test_experts_without_declared_inputs(self, tmp_path, probe, report_of, output, gpu):
        folder = shutil.copytree(output("qwen3_moe", "--scheme", "mxfp4")[0], tmp_path / "out")
        config = json.loads((folder / "config.json").read_text())
        for group in config["quantization_config"]["config_groups"].values():
            group["input_activations"] = None
        (folder / "config.json").write_text(json.dumps(config))
        assert (check(probe, report_of, gpu, folder, "--tp 1")["status"] in USABLE) != gpu.startswith("mi")
