"""Turns chats into tokens as vLLM's server does, from its validation of the request to its call of the template."""

from typing import Any

from gpus import Gpu
from protocol import Jobs, serve
from vllm_pose import pose_as


def tokens(folder: str, templates: list[str], chats: list[dict[str, Any]]) -> list[list[list[int] | None]]:
    """For each template, each chat's tokens, or None where vLLM refuses it."""
    import copy

    from transformers import AutoTokenizer
    from vllm.config import ModelConfig
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import hf

    config = ModelConfig(model=folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def render(template: str, chat: dict[str, Any]) -> list[int] | None:
        request = ChatCompletionRequest(**copy.deepcopy(chat))
        tools = request.tools and [tool.model_dump() for tool in request.tools]
        shape = hf.resolve_chat_template_content_format(template, tools, "auto", tokenizer, model_config=config)
        messages, _, _ = hf.parse_chat_messages(request.messages, config, content_format=shape)
        try:
            return hf.safe_apply_chat_template(
                config, tokenizer, messages, tools=tools, chat_template=template, add_generation_prompt=False
            )
        except VLLMValidationError:
            return None

    return [[render(template, chat) for chat in chats] for template in templates]


def prepare(gpu: Gpu) -> Jobs:
    pose_as(gpu, with_kernel_packages=False)
    return {"tokens": tokens}


if __name__ == "__main__":
    serve(prepare)
