"""Where a prompt has diverged, through the whole gateway."""

import asyncio

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.tokenization.template import ChatTemplate
from tests.support.staging import CHANGES, FORMS, as_chat, opening, with_timestamp
from tests.support.tenants import tenant_file


async def record_of(gateway, route, staged, headers=None):
    assert (await gateway.ask(route, headers, **FORMS[route](staged))).status == 200
    return await gateway.last_record()


@pytest.mark.parametrize("route", FORMS)
async def test_each_change_is_named_and_ordinary_requests_are_not(cluster, route):
    gateway = await cluster.gateway(await cluster.engine(prints_tools=True))
    for change, (kind, *parts) in CHANGES.items():
        # All these conversations have one system prompt, and each has its own further texts.
        staged = opening(change.__name__)
        for turn in range(4):
            record = await record_of(gateway, route, staged)
            assert (record["diverged_at"], record["divergence"]) == (None, None)
            staged = staged.followed(f"{turn} of {change.__name__}")
        record = await record_of(gateway, route, change(staged))
        assert (record["divergence"], record["diverged_at"]) == (
            kind,
            parts[list(FORMS).index(route)],
        )
        assert (await record_of(gateway, route, change(staged).followed(9)))["divergence"] is None


async def test_another_tenants_conversation_is_never_compared(cluster, tmp_path):
    tenants, keys = tenant_file(tmp_path, "north", "south")
    gateway = await cluster.gateway(await cluster.engine(), tenants=tenants)
    staged = opening().followed(1)
    await record_of(gateway, "chat/completions", staged, keys["north"])
    changed = with_timestamp(staged.followed(2))
    for tenant, part in ("south", None), ("north", "messages[0]"):
        record = await record_of(gateway, "chat/completions", changed, keys[tenant])
        assert record["diverged_at"] == part
    assert await gateway.metric("diverged_requests_total", tenant="north") == 1
    assert await gateway.metric("diverged_requests_total", tenant="south") == 0


async def test_the_cost_is_what_a_real_worker_computed_again(cluster):
    gateway = await cluster.gateway(await cluster.own_worker())

    async def send(staged):
        await gateway.ask("chat/completions", messages=as_chat(staged)["messages"], max_tokens=1)
        return await gateway.last_record()

    first = await send(opening())
    second = await send(with_timestamp(opening().followed(1)))
    lost = first["prompt_tokens"] - second["cached_tokens"]
    assert second["diverged_tokens"] == lost > 250
    assert await gateway.metric("diverged_tokens_total", model="m", kind="changed_start") == lost
    (ranked,) = (await gateway.get("/overview"))["divergences"]
    assert (ranked["tokens"], ranked["request_id"]) == (lost, second["request_id"])
    arguments = ["explain", second["request_id"], "--admin", gateway.admin]
    text = (await asyncio.to_thread(CliRunner().invoke, app, arguments)).stdout
    assert f"at messages[0], which cost {lost} tokens" in text
    assert "Move what varies" in text


@pytest.mark.parametrize("rewrites", [False, True])
async def test_a_template_that_rewrites_earlier_turns_is_recognised(cluster, rewrites):
    # Like Qwen3's, the rewriting template prints reasoning only for the latest answer.
    condition = "loop.revindex == 2" if rewrites else "true"
    template = ChatTemplate(
        "{% for m in messages %}{{ m.role }}:"
        f"{{% if m.role == 'assistant' and {condition} %}}(I have thought about it){{% endif %}}"
        "{{ m.content }}{% endfor %}assistant:<think>"
    )
    worker = await cluster.own_worker(chat_template=template)
    gateway = await cluster.gateway(worker, chat_templates={"m": template})
    for staged in opening(), opening().followed(1), opening().followed(1).followed(2):
        await gateway.ask("chat/completions", messages=as_chat(staged)["messages"], max_tokens=1)
    record = await gateway.last_record()
    assert record["diverged_at"] is None
    assert record["divergence"] == ("template_rewrite" if rewrites else None)
    assert (record["diverged_tokens"] > 250) == rewrites
