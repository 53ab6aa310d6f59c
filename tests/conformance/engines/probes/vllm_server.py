"""Reads a request and writes its reply with the classes of vLLM's server."""

from typing import Any

from gpus import Gpu
from protocol import Jobs, serve
from vllm_pose import pose_as


def models() -> Any:
    from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList

    return ModelList(data=[ModelCard(id="served", root="/models/served")]).model_dump(mode="json")


def read(path: str, body: dict[str, Any]) -> tuple[list[int], int]:
    """The prompt, and how many log-probabilities are asked for."""
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    request = CompletionRequest(**body)
    assert path == "/v1/completions" and request.model == "served" and not request.model_extra
    return request.prompt, request.to_sampling_params(max_tokens=1).prompt_logprobs


def reply(prompt: list[int], rows: list[dict[str, Any]]) -> Any:
    from vllm.entrypoints.openai.completion.protocol import CompletionResponse, CompletionResponseChoice, UsageInfo
    from vllm.logprobs import append_logprobs_for_next_position, create_prompt_logprobs

    logprobs = create_prompt_logprobs(flat_logprobs=False)
    for token, row in zip(prompt[1:], rows, strict=True):
        ids = [token, *row["ids"]]
        values = [row["next"], *row["values"]]
        append_logprobs_for_next_position(logprobs, ids, values, map(str, ids), row["rank"], len(row["ids"]))
    choice = CompletionResponseChoice(index=0, text="", prompt_logprobs=logprobs)
    return CompletionResponse(model="served", choices=[choice], usage=UsageInfo()).model_dump(mode="json")


def prepare(gpu: Gpu) -> Jobs:
    pose_as(gpu, with_kernel_packages=False)
    return {"models": models, "read": read, "reply": reply}


if __name__ == "__main__":
    serve(prepare)
