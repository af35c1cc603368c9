import pytest

from kvatlas.gateway.tokenize.agreement import CONFIRMATIONS, SAMPLE_EVERY
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import LocalTokenizer
from tests.support.tokenizer import TEMPLATE_WITH_TOOLS

MESSAGES = [{"role": "user", "content": "the quick brown fox " * 5}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]


async def with_local_tokenizer(cluster, engine, **settings):
    gateway = await cluster.gateway(engine, **settings)
    await gateway.every_worker(lambda worker: worker["local_tokenizer"])
    return gateway


async def calls_for(gateway, engine, count, **body):
    """Sends a chat `count` times, checks the predictions, and counts the calls of /tokenize."""
    before = len(engine.tokenized)
    for _ in range(count):
        reply = await gateway.ask("chat/completions", **{"messages": MESSAGES, **body})
        assert reply.predicted == reply.cached
    assert reply.cached > 0
    return len(engine.tokenized) - before


async def test_once_proved_the_local_tokenizer_is_only_sampled(cluster):
    engine = await cluster.engine()
    gateway = await with_local_tokenizer(cluster, engine)
    assert await calls_for(gateway, engine, SAMPLE_EVERY + 5) == CONFIRMATIONS + 1


async def test_a_long_prompt_is_tokenized_just_the_same(cluster):
    engine = await cluster.engine()
    gateway = await with_local_tokenizer(cluster, engine)
    long = [{"role": "user", "content": "word " * 2000}]
    assert await calls_for(gateway, engine, 5, messages=long) == CONFIRMATIONS


async def test_only_the_requests_on_which_we_differ_go_to_the_worker(cluster, caplog):
    engine = await cluster.engine(prints_tools=True)
    gateway = await with_local_tokenizer(cluster, engine)
    assert await calls_for(gateway, engine, 8) == CONFIRMATIONS
    assert await calls_for(gateway, engine, 8, tools=TOOLS) == 8
    assert await calls_for(gateway, engine, 8) == 0
    assert caplog.text.count("--chat-template") == 1


@pytest.mark.parametrize("model", ["", "m"])
async def test_given_the_workers_template_tools_are_tokenized_locally(cluster, model):
    engine = await cluster.engine(prints_tools=True)
    templates = {model: ChatTemplate(TEMPLATE_WITH_TOOLS)}
    gateway = await with_local_tokenizer(cluster, engine, chat_templates=templates)
    assert await calls_for(gateway, engine, 8, tools=TOOLS) == CONFIRMATIONS


async def test_a_wrong_count_in_an_answer_ends_the_trust(cluster):
    engine = await cluster.engine()
    gateway = await with_local_tokenizer(cluster, engine)
    assert await calls_for(gateway, engine, 5, tools=TOOLS) == CONFIRMATIONS
    engine.prints_tools = True
    await gateway.ask("chat/completions", messages=MESSAGES, tools=TOOLS)
    assert await calls_for(gateway, engine, 5, tools=TOOLS) == 5


async def test_without_a_local_tokenizer_the_worker_is_asked(cluster, tmp_path, caplog):
    engine = await cluster.engine(root=tmp_path / "on another machine")
    gateway = await cluster.gateway(engine)
    assert await calls_for(gateway, engine, 6) == 6
    assert "--tokenizer" in caplog.text


async def test_a_tokenizer_can_be_named(cluster, tmp_path, tokenizer_folder):
    engine = await cluster.engine(root=tmp_path / "on another machine")
    gateway = await with_local_tokenizer(cluster, engine, tokenizers={"m": str(tokenizer_folder)})
    assert await calls_for(gateway, engine, 6) == CONFIRMATIONS


async def test_without_the_workers_tokenize_the_local_one_serves(cluster):
    engine = await cluster.engine()
    engine.has_tokenize = False
    gateway = await with_local_tokenizer(cluster, engine)
    await calls_for(gateway, engine, 6)
    assert await gateway.metric("tokenized_total", source="local") == 6


async def test_with_neither_the_request_is_still_served(cluster, tmp_path):
    engine = await cluster.engine(root=tmp_path / "on another machine")
    engine.has_tokenize = False
    gateway = await cluster.gateway(engine)
    replies = [await gateway.ask("chat/completions", messages=MESSAGES) for _ in range(2)]
    assert [(reply.status, reply.predicted) for reply in replies] == [(200, 0)] * 2


async def test_earlier_turns_are_reused_within_one_scope_and_key(cluster, monkeypatch):
    owners = []
    gateway = await with_local_tokenizer(cluster, await cluster.engine())
    monkeypatch.setattr(LocalTokenizer, "tokenize", lambda _, item, owner: owners.append(owner))
    for key, salt in "aa", "aa", "ab", "ba":
        await gateway.ask(headers={"authorization": key}, prompt="x", cache_salt=salt)
    assert [owners.index(owner) for owner in owners] == [0, 0, 2, 3]
