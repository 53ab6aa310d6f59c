import json
import os
import subprocess

import pytest


@pytest.fixture
def convert(tmp_path):
    """Runs the binary; gives the output folder and the report, or None for both if the engine is refused."""

    def run(source, *flags, may_refuse=False):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        command = [os.environ["NARROWCAST"], "convert", source, out, "--json", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if may_refuse and done.returncode == 2 and " would " in done.stderr:
            return None, None
        assert done.returncode == 0, done.stderr
        return out, json.loads(done.stdout)

    return run
