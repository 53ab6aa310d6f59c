"""The Ray driver on a real cluster of this machine, with a worker killed midway."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

DRIVER = Path(__file__).parents[2] / "examples/ray_convert.py"
FLAGS = ["--scheme", "mxfp4", "--shard-size", "2MB", "--kernels", "scalar"]
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def kill_a_busy_worker(driver, out):
    while driver.poll() is None:
        for process in psutil.Process(driver.pid).children(recursive=True) if any(out.glob("*.safetensors")) else []:
            try:
                if "--part" in process.cmdline() and process.parent().name().startswith("ray::"):
                    return process.parent().send_signal(signal.SIGKILL) or True
            except psutil.Error:
                continue
        time.sleep(0.01)
    return False


def test_a_killed_worker_changes_no_byte(tmp_path, convert):
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    out, whole = tmp_path / "parts", convert(source, *FLAGS)[0]
    options = ["--parts", "3", "--pause", "1", "--address", "local", "--narrowcast", os.environ["NARROWCAST"]]
    driver = subprocess.Popen([sys.executable, DRIVER, source, out, *options, "--", *FLAGS], env=os.environ | LOCAL)
    killed = kill_a_busy_worker(driver, out)
    assert driver.wait() == 0 and killed
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (out, whole)]
    assert files[0] == files[1]
