"""Conversions on a real Ray cluster of this machine, whose workers know nothing of the driver's settings."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import tiny

DRIVER = Path(__file__).parents[2] / "examples/ray_convert.py"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
TOKEN = "hf_secret"
# At 0, Ray stays on the loopback address. A driver without it looks for the cluster on the machine's own.
LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
RECIPE = 'scheme = "mxfp4"\nshard_size = "200kB"\nkeep = "*.o_proj"'


@contextlib.contextmanager
def hub_of(folder, before_download):
    """Serves a folder as the gated model org/model. `before_download` may answer with a status instead."""
    files = {file.name: file.read_bytes() for file in folder.iterdir()}

    def entry(name, data):
        git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)} if name.endswith("tensors") else None
        return {"type": "file", "path": name, "size": len(data), "oid": git_hash, "lfs": large}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = self.answer()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

        def answer(self):
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return 401, b""
            if "/revision/" in self.path:
                return 200, json.dumps({"sha": COMMIT}).encode()
            if "/tree/" in self.path:
                return 200, json.dumps([entry(*file) for file in files.items()]).encode()
            data = files[self.path.rsplit("/", 1)[1]]
            if self.headers["Range"]:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return 206, data[first : last + 1]
            return self.path.endswith("tensors") and before_download() or 200, data

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Starts before the driver has a Hub, a token or a recipe. Gives its address and the process that holds it."""
    start = "import ray; print(ray.init(num_cpus=2, include_dashboard=False)['gcs_address'], flush=True); input()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", LOOPBACK_ONLY: "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", start], env=environment, **pipes) as holder:
        yield holder.stdout.readline().strip(), psutil.Process(holder.pid)
        holder.communicate("\n")


@pytest.mark.parametrize("fault", ["killed worker", "outage"])
def test_the_parts_of_a_gated_model_have_the_hashes_of_one_run(tmp_path, monkeypatch, convert, cluster, fault):
    address, holder = cluster
    tiny.build("qwen3_moe", {}).save_pretrained(tmp_path / "model", max_shard_size="300kB", save_original_format=True)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(RECIPE)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(TOKEN)
    faults = []

    def before_download():
        # The driver's dry run is over. No worker may depend on its files.
        recipe.unlink(missing_ok=True)
        (tmp_path / "hf/token").unlink(missing_ok=True)
        if fault == "outage" and len(faults) < 30:
            faults.append(fault)
            return 503
        if not faults:
            busy = [each for each in holder.children(recursive=True) if each.name().startswith("ray::_run")]
            faults.append(busy[0].send_signal(signal.SIGKILL))

    with hub_of(tmp_path / "model", before_download) as endpoint:
        monkeypatch.setenv(LOOPBACK_ONLY, "0")
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        options = ["--parts", "3", "--pause", "0.1", "--address", address, "--", "--recipe", recipe.name]
        subprocess.run([sys.executable, DRIVER, "org/model", "parts", *options], cwd=tmp_path, check=True, timeout=300)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        (tmp_path / "again.toml").write_text(RECIPE)
        whole, report = convert("org/model", "--recipe", tmp_path / "again.toml")
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (tmp_path / "parts", whole)]
    assert faults and report["shards"] > 3 and files[0] == files[1]
