"""The `kvatlas worker` command. Flags that it shares with vLLM have vLLM's names."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
import typer

from kvatlas.cli.common import (
    DEFAULT_MODEL,
    Host,
    LogLevel,
    LogLevelName,
    NoToken,
    Port,
    Token,
    fail,
    read_template,
    run_server,
    set_up_log,
)
from kvatlas.cli.config import Config
from kvatlas.engines.vllm_transfers import ConnectorConfig
from kvatlas.events.trtllm_encoder import HashAlgorithm
from kvatlas.web.admin_auth import AdminAuth

_T = TypeVar("_T")
_GRACE_SECONDS = 3


class RunnerKind(StrEnum):
    AUTO = "auto"
    GENERATE = "generate"
    POOLING = "pooling"


def worker(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help="A Hugging Face name, a local folder, or the built-in tiny or tiny-hybrid.",
        ),
    ] = DEFAULT_MODEL,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in requests. Repeat the flag for more names."),
    ] = None,
    runner: Annotated[
        RunnerKind,
        typer.Option(
            case_sensitive=False,
            help="Serve completions and chats (generate), or embeddings (pooling).",
        ),
    ] = RunnerKind.AUTO,
    pooler_config: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help="Options for embeddings: enable_chunked_processing, max_embed_len and normalize.",
        ),
    ] = "{}",
    max_model_len: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most tokens in a prompt and its answer.  [default: the model's, if it fits]",
        ),
    ] = None,
    block_size: Annotated[
        int, typer.Option(min=1, max=1 << 20, help="The number of tokens in a page.")
    ] = 16,
    prefix_match_unit: Annotated[
        int | None,
        typer.Option(
            min=1, help="Hits are multiples of this many tokens.  [default: the block size]"
        ),
    ] = None,
    enable_prefix_caching: Annotated[bool, typer.Option(help="Reuse cached prefixes.")] = True,
    kv_cache_memory_bytes: Annotated[
        int | None, typer.Option(min=1, help="The size of the KV cache.  [default: up to 1 GiB]")
    ] = None,
    num_gpu_blocks_override: Annotated[
        int | None,
        typer.Option(min=1, help="The size of the KV cache in pages, instead of in bytes."),
    ] = None,
    kv_offloading_size: Annotated[
        float, typer.Option(min=0, max=1 << 20, help="The size of the cache's host tier, in GiB.")
    ] = 0,
    max_num_seqs: Annotated[int, typer.Option(min=1, help="The most sequences in a batch.")] = 16,
    max_num_batched_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in a batch.")
    ] = 512,
    lora_modules: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=NAME_OR_FOLDER",
            help="A PEFT LoRA adapter to serve. Repeat the flag for more adapters.",
        ),
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A chat template to use instead of the model's."),
    ] = None,
    kv_events_config: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help="vLLM's options for KV events. Events and replay are on by default.",
        ),
    ] = "{}",
    kv_transfer_config: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help="vLLM's options for transfers: NixlConnector for handoffs, a p2p tier for pulls.",
        ),
    ] = None,
    trtllm_events: Annotated[
        HashAlgorithm | None,
        typer.Option(
            case_sensitive=False,
            help="Queue TensorRT-LLM's events with this hash algorithm, instead of vLLM's.",
        ),
    ] = None,
    token: Token = None,
    insecure_no_token: NoToken = False,
    log_level: LogLevel = LogLevelName.INFO,
    config: Config = None,
    # These two flags of vLLM are accepted and ignored, because their features are always on.
    enable_lora: Annotated[bool, typer.Option("--enable-lora", hidden=True)] = False,
    enable_prompt_tokens_details: Annotated[
        bool, typer.Option("--enable-prompt-tokens-details", hidden=True)
    ] = False,
    # `kvatlas serve` passes this flag to the workers that it starts.
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
) -> None:
    """Run a small model on the CPU, behind vLLM's routes, events and metrics."""
    if supervised:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    # These are imported here, so that other commands do not load NumPy, Jinja and tokenizers.
    from kvatlas.feeds.publisher import EventsConfig
    from kvatlas.worker.app import running
    from kvatlas.worker.loader import load_model
    from kvatlas.worker.memory import CacheSizes
    from kvatlas.worker.settings import PoolerConfig, WorkerSettings

    if prefix_match_unit and block_size % prefix_match_unit:
        message = f"{prefix_match_unit} does not divide the block size {block_size}"
        raise typer.BadParameter(message, param_hint="--prefix-match-unit")
    if math.isnan(kv_offloading_size):
        raise typer.BadParameter("the size must be a number", param_hint="--kv-offloading-size")
    if kv_transfer_config is not None and trtllm_events is not None:
        message = "a worker that imitates TensorRT-LLM has no transfers"
        raise typer.BadParameter(message, param_hint="--kv-transfer-config")
    host_bytes = int(kv_offloading_size * (1 << 30))
    settings = WorkerSettings(
        model=model,
        host=host,
        port=port,
        names=served_model_name or (),
        runner=runner.value,
        pooler=_parse_json_flag(pooler_config, PoolerConfig, "--pooler-config"),
        max_model_len=max_model_len,
        sizes=CacheSizes(block_size, kv_cache_memory_bytes, host_bytes, num_gpu_blocks_override),
        match_unit=prefix_match_unit,
        prefix_caching=enable_prefix_caching,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        loras=_parse_lora_modules(lora_modules or []),
        chat_template=None if chat_template is None else read_template(chat_template),
        events=_parse_json_flag(kv_events_config, EventsConfig, "--kv-events-config"),
        trtllm_events=trtllm_events,
        admin_auth=AdminAuth(token, insecure_no_token),
        transfers=None if kv_transfer_config is None else _parse_transfers(kv_transfer_config),
    )
    set_up_log(LogLevelName.WARNING if supervised else log_level)
    try:
        loaded = load_model(settings)
    except ValueError as error:
        fail(error)
    run_server(_print_url(running(loaded)) if supervised else running(loaded))


def _parse_json_flag(text: str, shape: type[_T], flag: str) -> _T:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _parse_transfers(text: str) -> ConnectorConfig:
    flag = "--kv-transfer-config"
    config = _parse_json_flag(text, ConnectorConfig, flag)
    if config.handoff_connector is None and config.peer_tier is None:
        message = 'expected "kv_connector": "NixlConnector", or a secondary tier of "type": "p2p"'
        raise typer.BadParameter(message, param_hint=flag)
    return config


def _parse_lora_modules(entries: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, source = entry.partition("=")
        if not name or not source or name in adapters:
            message = f"expected NAME=NAME_OR_FOLDER with a unique name, not {entry!r}"
            raise typer.BadParameter(message, param_hint="--lora-modules")
        adapters[name] = source
    return adapters


@contextlib.asynccontextmanager
async def _print_url(service: AbstractAsyncContextManager[str]) -> AsyncIterator[None]:
    """Run the worker, and print its URL for the supervisor once it is ready."""
    async with service as url:
        print(url, flush=True)
        yield


def _exit_with_supervisor() -> None:
    """Shut down when standard input closes, and exit by force if that takes too long.

    The supervisor holds the other end of the pipe, which closes even if the supervisor is killed.
    """
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
