"""The functions give what the commands give."""

import dataclasses
import inspect
import json
import pickle
import re
from importlib import metadata
from pathlib import Path

import pytest

import narrowcast

EXPERTS = Path(__file__).parents[2] / "formats/vectors/layouts/per-expert"


def assert_whole(report):
    """Every key of the JSON is an attribute with the same value."""

    def compare(found, expected):
        if isinstance(expected, dict):
            assert dataclasses.is_dataclass(found) or found.keys() == expected.keys()
            for key, value in expected.items():
                compare(found[key] if isinstance(found, dict) else getattr(found, key), value)
        elif isinstance(expected, list):
            for item, value in zip(found, expected, strict=True):
                compare(item, value)
        else:
            assert found == expected

    compare(report, report.to_dict())
    assert str(report) and pickle.loads(pickle.dumps(report)).to_json() == report.to_json()
    return report


def test_the_wheel_depends_on_nothing_and_holds_the_command(command):
    wheel = metadata.distribution("narrowcast")
    assert not wheel.requires and "cp39-abi3" in wheel.read_text("WHEEL")
    assert command("--version").stdout == f"narrowcast {narrowcast.__version__}\n"


def test_every_flag_is_a_documented_keyword(command):
    names = set(re.findall(r"^  (\w+)  ", command("--help").stdout, re.MULTILINE)) - {"help", "completions"}
    assert len(names) >= 12
    for name in names:
        flags = set(re.findall(r"^ {6}--([a-z0-9-]+)", command(name, "-h").stdout, re.MULTILINE)) - {"json"}
        function = getattr(narrowcast, name)
        parameters = inspect.signature(function).parameters.values()
        keywords = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY} - {"progress"}
        assert keywords == {flag.replace("-", "_") for flag in flags}
        assert all(f" {keyword}: " in function.__doc__ for keyword in keywords)


def test_a_conversion_has_the_commands_bytes_and_report(source, command, files_of):
    flags = ["--scheme=mxfp4", "--keep=*.o_proj", "--keep=*.down_proj", "--shard-size=100000", "--hash-source"]
    expected = json.loads(command("convert", source, "theirs", *flags, "--json").stdout)
    keep = ["*.o_proj", "*.down_proj"]
    report = narrowcast.convert(source, "-ours", scheme="mxfp4", keep=keep, shard_size=100_000, hash_source=True)
    assert files_of("-ours") == files_of("theirs") != {}
    assert assert_whole(report).to_dict()["roles"] == expected["roles"] and report.shards > 1
    assert isinstance(report.engines[0], narrowcast.reports.EngineReport)


def test_a_recipe_may_be_a_mapping(source, files_of):
    Path("recipe.toml").write_text('scheme = "mxfp4"\n[[rules]]\nscheme = "bf16"\nlayers = ["0"]')
    narrowcast.convert(source, "file", recipe="recipe.toml")
    narrowcast.convert(source, "mapping", recipe={"scheme": "mxfp4", "rules": [{"scheme": "bf16", "layers": ["0"]}]})
    assert files_of("file") == files_of("mapping")


def test_a_searched_recipe_converts_and_is_compared(source, texts):
    sizes = [narrowcast.capacity(source, scheme=scheme).weight_bytes for scheme in ("mxfp4", "bf16")]
    searched = assert_whole(narrowcast.search(source, out="best.toml", size=sum(sizes) // 2, calibration=texts))
    assert narrowcast.convert(source, "best", recipe="best.toml").weight_bytes == searched.weight_bytes
    narrowcast.convert(source, "small", scheme="mxfp4")
    assert assert_whole(narrowcast.compare(source, ["small", "best"], text=texts)).best == 1


def test_every_other_function_gives_its_report(source, texts):
    for part in ("0/2", "1/2"):
        assert_whole(narrowcast.convert(source, "out", scheme="fp8-block", shard_size="100kB", part=part))
    assert assert_whole(narrowcast.finish("out")).parts == 2
    assert assert_whole(narrowcast.inspect("out")).family == "llama"
    assert assert_whole(narrowcast.check("out", tp=1)).passed
    assert assert_whole(narrowcast.capacity("out", gpu="h100", context="2k")).setup.fits
    assert_whole(narrowcast.doctor(device="cpu"))
    assert_whole(narrowcast.repack(EXPERTS, "grouped", layout="grouped", ep=2))
    assert_whole(narrowcast.reference(source, out="reference.safetensors", text=texts, with_head=True))
    assert_whole(narrowcast.logits("out", out="logits.safetensors", text=texts))

    rounded = assert_whole(narrowcast.verify(source, "out", text=texts, html="page.html"))
    plain = narrowcast.verify(source, "out", text=texts, activations=False)
    saved = narrowcast.verify("reference.safetensors", "logits.safetensors")
    assert rounded and rounded.mean_kl != plain.mean_kl == pytest.approx(saved.mean_kl, rel=1e-3)
    assert "Passed" in Path("page.html").read_text()


def test_a_failed_check_is_a_report_that_is_false(source, texts):
    narrowcast.convert(source, "out", scheme="mxfp4")
    with pytest.warns(narrowcast.NarrowcastWarning, match="^in-memory.jsonl has too few tokens") as caught:
        result = narrowcast.verify(source, "out", text=texts, max_kl=1e-9)
    assert not result and not result.passed and result.failures[0].check == "mean-kl"
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("kind", "arguments", "keywords"),
    [
        ("options", ["source", "out"], {"scheme": "fp9"}),
        ("options", ["source", "out"], {"scheme": "mxfp4", "tp": True}),
        ("options", ["source", "out"], {"recipe": {"schem": "mxfp4"}}),
        ("source", ["absent", "out"], {"scheme": "mxfp4"}),
        ("download", ["org/absent", "out"], {"scheme": "mxfp4"}),
        ("refused", ["ragged", "out"], {"scheme": "fp8-block"}),
        ("output", ["source", "ragged"], {"scheme": "mxfp4"}),
        ("device", ["source", "out"], {"scheme": "mxfp4", "device": "cuda"}),
    ],
)
def test_each_kind_of_error_is_reached(source, llama, kind, arguments, keywords):
    llama("ragged", hidden=96)
    with pytest.raises(narrowcast.Error) as caught:
        narrowcast.convert(*arguments, **keywords)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.transient) == (kind, False) and str(error) == error.message != ""


def test_the_command_exits_with_its_error_as_json(command):
    done = command("inspect", "absent", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["kind"]) == (2, "source")
