"""Starts local `kvatlas worker` processes for a `kvatlas serve` that was given no `--worker`."""

import asyncio
import contextlib
import json
import logging
import os
import shlex
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from dataclasses import replace

import typer

from kvatlas.api import chat, embeddings
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.gateway.app import running
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.tokenizer import load_tokenizer
from kvatlas.web.server import StartupError
from kvatlas.worker.model.checkpoint import Checkpoint, fetch_checkpoint

_log = logging.getLogger(__name__)
_STOP_SECONDS = 5
_QUESTION = "Name three things to see in a harbour."


def fetch_model(model: str) -> tuple[list[str], Checkpoint]:
    """Download the model once for all workers, and return their flags and its checkpoint."""
    try:
        if not ModelFiles(model).is_here:
            _log.info("fetching %s from Hugging Face, unless it is cached", model)
        checkpoint = fetch_checkpoint(model)
    except ValueError as error:
        raise ValueError(
            f"cannot load the model {model}: {error}. --model tiny needs no download"
        ) from error
    load_tokenizer(model)
    _log.info("%s is ready, with %s", model, _describe_weights(checkpoint))
    source = str(checkpoint.folder or model)
    return [f"--model={source}", f"--served-model-name={model}"], checkpoint


def transfer_flags(number: int, *, handoffs: bool, pulls: bool) -> list[str]:
    """Return the flags that set a worker up for transfers. The worker 0 is the prefiller."""
    config: dict[str, object] = {}
    if handoffs:
        config = {"kv_connector": "NixlConnector"}
        config["kv_role"] = "kv_consumer" if number else "kv_producer"
    if pulls:
        config["kv_connector_extra_config"] = {"secondary_tiers": [{"type": "p2p"}]}
    return [f"--kv-transfer-config={json.dumps(config)}"] if config else []


@contextlib.asynccontextmanager
async def running_with_local_workers(
    settings: GatewaySettings, model: str, worker_flags: list[list[str]], checkpoint: Checkpoint
) -> AsyncIterator[None]:
    """Run a worker for each list of flags and a gateway before them, and print a request to try."""
    count = len(worker_flags)
    async with contextlib.AsyncExitStack() as stack:
        _log.info("starting %d workers", count)
        token = settings.admin_auth.token
        workers = [
            await stack.enter_async_context(_worker_process(flags, count, token))
            for flags in worker_flags
        ]
        specs = [WorkerSpec(url) for url in await _wait_for_urls(workers)]
        urls = await stack.enter_async_context(running(replace(settings, workers=specs)))
        line = _curl_command(urls.public, model, checkpoint.is_embedder)
        if settings.tenants is not None:
            line += ' -H "authorization: Bearer $KEY"'
        typer.echo(f"\nSend this twice, and watch the x-kvatlas headers:\n\n{line}\n")
        watcher = asyncio.create_task(_cancel_when_all_exit(workers, asyncio.current_task()))
        try:
            yield
        finally:
            all_exited = watcher.done()
            watcher.cancel()
            if all_exited:
                raise StartupError("every worker has ended")


async def _wait_for_urls(workers: list[Process]) -> list[str]:
    """Return the URL that each worker prints when it is ready. Raise StartupError if one exits."""
    urls = []
    for number, process in enumerate(workers, 1):
        assert process.stdout is not None
        line = await process.stdout.readline()
        url = line.decode().strip()
        if not url:
            raise StartupError(f"worker {number} ended with status {await process.wait()}")
        _log.info("worker %d of %d is ready", number, len(workers))
        urls.append(url)
    return urls


async def _cancel_when_all_exit(
    workers: list[Process], service: asyncio.Task[object] | None
) -> None:
    """Log each worker's exit, and cancel `service` after the last."""

    async def report(number: int, process: Process) -> None:
        _log.error("worker %d ended with status %d", number, await process.wait())

    await asyncio.gather(*(report(*numbered) for numbered in enumerate(workers, 1)))
    assert service is not None
    service.cancel()


@contextlib.asynccontextmanager
async def _worker_process(
    flags: list[str], count: int, token: str | None
) -> AsyncIterator[Process]:
    """Run one of `count` workers on its share of the cores. Closing its input stops it."""
    # The gateway's environment variables are not meant for the workers.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVATLAS_")}
    threads = str(max(1, len(os.sched_getaffinity(0)) // count))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "kvatlas", "worker", "--supervised", "--port=0", *flags),
        stdin=PIPE,
        stdout=PIPE,
        env={"OMP_NUM_THREADS": threads, "KVATLAS_TOKEN": token or "", **env},
        # Ctrl-C must reach only the gateway, which first lets its requests finish.
        start_new_session=True,
    )
    try:
        yield process
    finally:
        assert process.stdin is not None
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


def _describe_weights(checkpoint: Checkpoint) -> str:
    size = sum(shard.stat().st_size for shard in checkpoint.shards)
    return f"{size / 1e6:,.0f} MB of weights" if size else "random weights"


def _curl_command(url: str, model: str, is_embedder: bool) -> str:
    if is_embedder:
        route = embeddings.ROUTE
        data = json.dumps({"model": model, "input": _QUESTION})
    else:
        route = chat.ROUTE
        messages = [{"role": "user", "content": _QUESTION}]
        data = json.dumps({"model": model, "max_tokens": 32, "messages": messages})
    header = "content-type:application/json"
    return shlex.join(["curl", "-si", url + route.path, "-H", header, "-d", data])
