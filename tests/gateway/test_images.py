import pytest

from tests.support.net import free_port
from tests.support.tokenizer import write_tokenizer

TEMPLATE = """{{ bos_token }}{% for message in messages %}<{{ message.role }}>
{%- for part in message.content %}{{ part.text if part.type == "text" else "~" }}{% endfor %}
{{- "\\n" }}{% endfor %}<assistant>"""
CAT, DOG = "data:image/png;base64,Y2F0", "data:image/png;base64,ZG9n"


@pytest.fixture
async def engine(cluster, tmp_path):
    return await cluster.engine(root=write_tokenizer(tmp_path, chat_template=TEMPLATE))


async def ask(gateway, *urls, text="what is it? " * 4, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    reply = await gateway.ask("chat/completions", messages=messages, **fields)
    return reply.predicted, reply.cached


async def test_equal_tokens_with_another_image_do_not_match(cluster, engine):
    gateway = await cluster.gateway(engine)
    results = [await ask(gateway, *urls) for urls in ([CAT], [DOG], [CAT], [CAT, DOG], [DOG, CAT])]
    assert results == [(0, 0), (0, 0), (96, 96), (32, 32), (32, 32)]
    assert {body["mm_payload"] for body in engine.rendered} == {"none"}
    assert not any(b"mm_payload" in body for body, _ in engine.received)


async def test_an_inline_image_is_remembered_for_its_scope_and_options(cluster, engine):
    gateway = await cluster.gateway(engine)
    await gateway.every_worker(lambda worker: worker["local_tokenizer"])
    for turn in range(8):
        predicted, cached = await ask(gateway, CAT, text="tell me more " * (turn + 1))
        assert predicted == cached >= 32 * (turn > 0)
    assert len(engine.rendered) == 3
    await ask(gateway, CAT, cache_salt="another")
    await ask(gateway, CAT, mm_processor_kwargs={"size": 1})
    assert len(engine.rendered) == 5


async def test_a_repeated_chat_is_remembered_even_without_a_tokenizer(cluster):
    engine = await cluster.engine(root="/nowhere")
    gateway = await cluster.gateway(engine)
    assert [await ask(gateway, CAT) for _ in range(2)] == [(0, 0), (96, 96)]
    assert len(engine.rendered) == 1


async def test_a_url_is_neither_fetched_nor_remembered(cluster, engine):
    gateway, url = await cluster.gateway(engine), f"http://127.0.0.1:{free_port()}/cat.png"
    assert [await ask(gateway, url) for _ in range(6)][-1] == (96, 96)
    assert len(engine.rendered) == 6


async def test_without_a_render_route_images_go_by_load(cluster, engine, caplog):
    engine.renders = False
    gateway = await cluster.gateway(engine)
    assert [await ask(gateway, CAT) for _ in range(2)] == [(0, 0), (0, 96)]
    assert caplog.text.count("--enable-scale-out") == 1
