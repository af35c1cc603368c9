"""`kvatlas serve` without `--worker`: the gateway in front of workers of our own."""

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

from kvatlas.gateway.app import running
from kvatlas.gateway.settings import GatewaySettings, WorkerSpec
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.tokenizer import load_tokenizer
from kvatlas.web.server import StartupError
from kvatlas.worker.model.checkpoint import Checkpoint, fetch

_log = logging.getLogger(__name__)
_STOP_SECONDS = 5
_QUESTION = "Name three things to see in a harbour."


def prepare(model: str) -> tuple[list[str], Checkpoint]:
    """Download once for all workers. Returns their flags, and the model."""
    try:
        if not ModelFiles(model).is_here:
            _log.info("fetching %s from Hugging Face, unless it is cached", model)
        checkpoint = fetch(model)
    except ValueError as error:
        raise ValueError(
            f"cannot load the model {model}: {error}. --model tiny needs no download"
        ) from error
    load_tokenizer(model)
    _log.info("%s is ready, with %s", model, _weight_size(checkpoint))
    here = str(checkpoint.folder or model)
    return [f"--model={here}", f"--served-model-name={model}"], checkpoint


@contextlib.asynccontextmanager
async def trial(
    settings: GatewaySettings, model: str, count: int, flags: list[str], checkpoint: Checkpoint
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        _log.info("starting %d workers", count)
        token = settings.admin_auth.token
        workers = [
            await stack.enter_async_context(_worker(flags, count, token)) for _ in range(count)
        ]
        specs = []
        for number, process in enumerate(workers, 1):
            assert process.stdout is not None
            if not (url := (await process.stdout.readline()).decode().strip()):
                raise StartupError(f"worker {number} ended with status {await process.wait()}")
            _log.info("worker %d of %d is ready", number, count)
            specs.append(WorkerSpec(url))
        urls = await stack.enter_async_context(running(replace(settings, workers=specs)))
        line = _curl(urls.public, model, checkpoint.is_embedder)
        line += ' -H "authorization: Bearer $KEY"' * (settings.tenants is not None)
        typer.echo(f"\nSend this twice, and watch the x-kvatlas headers:\n\n{line}\n")
        watcher = asyncio.create_task(_watch(workers, asyncio.current_task()))
        try:
            yield
        finally:
            if not watcher.cancel():
                raise StartupError("every worker has ended")


async def _watch(workers: list[Process], service: asyncio.Task[object] | None) -> None:
    async def report(number: int, process: Process) -> None:
        _log.error("worker %d ended with status %d", number, await process.wait())

    await asyncio.gather(*(report(*numbered) for numbered in enumerate(workers, 1)))
    assert service is not None
    service.cancel()


@contextlib.asynccontextmanager
async def _worker(flags: list[str], count: int, token: str | None) -> AsyncIterator[Process]:
    # The gateway's own options are not meant for them.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVATLAS_")}
    threads = str(max(1, len(os.sched_getaffinity(0)) // count))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "kvatlas", "worker", "--supervised", "--port=0", *flags),
        stdin=PIPE,
        stdout=PIPE,
        env={"OMP_NUM_THREADS": threads, "KVATLAS_TOKEN": token or "", **env},
        start_new_session=True,  # Ctrl-C is for the gateway, which lets answers finish first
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


def _weight_size(checkpoint: Checkpoint) -> str:
    size = sum(shard.stat().st_size for shard in checkpoint.shards)
    return f"{size / 1e6:,.0f} MB of weights" if size else "random weights"


def _curl(url: str, model: str, embeds: bool) -> str:
    chat = {"max_tokens": 32, "messages": [{"role": "user", "content": _QUESTION}]}
    route, body = ("embeddings", {"input": _QUESTION}) if embeds else ("chat/completions", chat)
    target, data = f"{url}/v1/{route}", json.dumps({"model": model, **body})
    return shlex.join(["curl", "-si", target, "-H", "content-type:application/json", "-d", data])
