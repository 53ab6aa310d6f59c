import json
import os
import subprocess

import pytest


@pytest.fixture
def narrowcast():
    """Runs the binary; gives its report, or None if it may be refused and an engine's rule refuses it."""

    def run(*arguments, may_refuse=False):
        done = subprocess.run([os.environ["NARROWCAST"], *arguments, "--json"], capture_output=True, text=True)
        if may_refuse and done.returncode == 2 and " would " in done.stderr:
            return None
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def convert(tmp_path, narrowcast):
    """Gives the output folder and the report, or None for both if the engine is refused."""

    def run(source, *flags, may_refuse=False):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        report = narrowcast("convert", source, out, *flags, may_refuse=may_refuse)
        return (out if report else None), report

    return run
