"""Reads a request and writes its reply with the classes of SGLang's server."""

from typing import Any

from gpus import Gpu
from protocol import Jobs, serve
from sglang_pose import pose_as


def models() -> Any:
    from sglang.srt.entrypoints.openai.protocol import ModelCard, ModelList

    return ModelList(data=[ModelCard(id="served", root="served")]).model_dump(mode="json")


def read(path: str, body: dict[str, Any]) -> tuple[list[int], int]:
    """The prompt, and how many log-probabilities are asked for."""
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    request = GenerateReqInput(**body)
    request.normalize_batch_and_arguments()
    assert path == "/generate" and request.is_single and request.return_logprob and request.logprob_start_len == 0
    assert SamplingParams(**request.sampling_params).max_new_tokens == 1
    return list(request.input_ids), request.top_logprobs_num


def reply(prompt: list[int], rows: list[dict[str, Any]]) -> Any:
    """The scheduler puts a None before each list, for the first token."""
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    manager = object.__new__(TokenizerManager)
    own, values, ids = ([None, *(row[key] for row in rows)] for key in ("next", "values", "ids"))
    logprobs = {
        "input_token_logprobs": manager.detokenize_logprob_tokens(own, prompt, False),
        "input_top_logprobs": manager.detokenize_top_logprobs_tokens(values, ids, False),
    }
    return {"text": "", "meta_info": logprobs}


def prepare(gpu: Gpu) -> Jobs:
    pose_as(gpu)
    return {"models": models, "read": read, "reply": reply}


if __name__ == "__main__":
    serve(prepare)
