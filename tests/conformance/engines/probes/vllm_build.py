"""From a command that narrowcast printed to vLLM's own config and model."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from stand_ins import AllocateOnCpu, process_group

PROGRAM = ["vllm", "serve"]


@cache
def argument_parser() -> Any:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def configure(command: str) -> Any:
    """Takes the steps of `vllm serve` up to the start of its workers. Tiny models have no tokenizer."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import validate_parsed_serve_args

    words = shlex.split(command)
    assert words[:2] == PROGRAM, command
    arguments = argument_parser().parse_args([*words[2:], "--skip-tokenizer-init", "--enforce-eager"])
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(headless=arguments.headless)


@contextmanager
def on_rank(config: Any, rank: int) -> Iterator[Any]:
    """Gives the model loader of one tensor-parallel rank."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    for name in ("_WORLD", "_TP", "_EP"):
        setattr(parallel_state, name, process_group(rank, config.parallel_config.tensor_parallel_size))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, process_group(0, 1))
    # Every model registers its layers here, and shares its rotary tables with the last one.
    config.compilation_config.static_forward_context.clear()
    rotary_embedding._ROPE_DICT.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), AllocateOnCpu():
        yield get_model_loader(config.load_config)
