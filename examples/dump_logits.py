"""Saves a running engine's logits, so that `narrowcast verify` can judge what users really get.

    narrowcast reference SOURCE --out reference.safetensors --with-head --sequences 4 --length 128
    vllm serve CANDIDATE --max-logprobs -1
    python dump_logits.py vllm http://localhost:8000 reference.safetensors served.safetensors
    narrowcast verify reference.safetensors served.safetensors

The whole vocabulary crosses as JSON for every token, so keep the text short. Needs numpy and safetensors.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

Row = dict[int, float]


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return dict(json.load(response))
    except urllib.error.HTTPError as error:
        sys.exit(f"{url}: {error}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"{url}: {error}. Check that the engine is running there")


def from_vllm(url: str, ids: list[int], vocab: int) -> list[Row]:
    answer = post(f"{url}/v1/completions", {"prompt": ids, "max_tokens": 1, "prompt_logprobs": -1})
    rows = answer["choices"][0]["prompt_logprobs"][1:]
    return [{int(token): entry["logprob"] for token, entry in row.items()} for row in rows]


def from_sglang(url: str, ids: list[int], vocab: int) -> list[Row]:
    wanted = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": vocab}
    answer = post(f"{url}/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, **wanted})
    return [{token: logprob for logprob, token, _ in row} for row in answer["meta_info"]["input_top_logprobs"][1:]]


def main() -> None:
    engines = {"vllm": from_vllm, "sglang": from_sglang}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("url")
    parser.add_argument("reference", help="a saved reference, whose tokens are used")
    parser.add_argument("out")
    args = parser.parse_args()
    reference = safe_open(args.reference, "numpy")
    names, vocab = reference.keys(), int(reference.metadata()["vocab_size"])
    tensors = {name: reference.get_tensor(name) for name in names if name.startswith("input_ids.")}
    for number in range(len(tensors)):
        ids = tensors[f"input_ids.{number}"].tolist()
        # An engine gives the distribution before each token, so one more token yields the last row.
        rows = engines[args.engine](args.url.rstrip("/"), ids + ids[-1:], vocab)
        if len(rows) != len(ids) or any(len(row) < vocab for row in rows):
            sys.exit(f"{args.url} did not give the whole vocabulary for every token of sequence {number}")
        tensors[f"logits.{number}"] = np.array([[row[token] for token in range(vocab)] for row in rows], np.float32)
    save_file(tensors, args.out)


if __name__ == "__main__":
    main()
