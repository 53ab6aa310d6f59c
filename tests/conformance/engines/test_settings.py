"""Which settings of a config reach each engine's model."""

import json
import tempfile
from pathlib import Path

import pytest
from client import PROGRAMS, USABLE, EngineError
from variations import BASES, VARIATIONS, varied


@pytest.mark.parametrize("family", VARIATIONS)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_a_verdict_is_usable_exactly_if_the_class_follows_the_setting(
    tmp_path, probe, report_of, output, engine, family
):
    original = json.loads((output(family, "--scheme", "bf16")[0] / "config.json").read_text())
    base = varied(original, BASES.get(family, {}))

    def try_config(config):
        """Our verdict, and what the engine builds from the config that a conversion would write."""
        # SGLang keeps the config of each path that it has seen.
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "config.json").write_text(json.dumps(config))
        report = report_of("capacity", folder, "--scheme", "bf16", "--engine", engine, "--gpu", "h100", "--tp", 1)
        if family == "qwen3_next":
            config = config | {"rope_theta": config["rope_parameters"]["rope_theta"]}
            (folder / "config.json").write_text(json.dumps(config))
        try:
            built = probe(engine).ask("settings", command=f"{PROGRAMS[engine]} {folder}")
        except EngineError:
            built = None
        return report["setup"]["status"] in USABLE, built

    # The first model of a class is built otherwise than the next, since some classes are patched as they are used.
    try_config(base)
    is_usable, usual = try_config(base)
    assert is_usable and usual and try_config(base) == (True, usual)
    wrong = {}
    for name, changes in VARIATIONS[family].items():
        is_usable, built = try_config(varied(base, changes))
        if is_usable != (built not in (None, usual)):
            wrong[name] = "said to load" if is_usable else "said not to"
    assert not wrong


@pytest.mark.parametrize("engine", PROGRAMS)
@pytest.mark.parametrize(("family", "changes"), [("qwen3", {"num_hidden_layers": 1}), ("llama", {"dtype": "float9"})])
def test_an_invalid_config_is_refused(tmp_path, probe, report_of, source, engine, family, changes):
    config = json.loads((source(family) / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert report_of("capacity", tmp_path, "--engine", engine, "--tp", 1)["setup"]["status"] == "refused"
    with pytest.raises(EngineError):
        probe(engine).ask("settings", command=f"{PROGRAMS[engine]} {tmp_path}")
