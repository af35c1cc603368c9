"""`make test` runs these with tokenizers 0.2x as well as 1.x."""

import json
from array import array

import pytest

from kvatlas.api import ROUTES
from kvatlas.api.inputs import TextInput
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer import TEMPLATE, encode, write_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def chat(messages=HELLO, **fields):
    body = json.dumps({"messages": messages, **fields}).encode()
    return ROUTES["/v1/chat/completions"].parse_body(body).inputs[0]


def tokenize(folder, item, template=None):
    tokens = load_tokenizer(str(folder), template and ChatTemplate(template)).tokenize(item)
    return tokens and array("I", tokens).tolist()


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("repeats", [1, 500])
def test_text_is_never_truncated(tokenizer_folder, special, repeats):
    text = "longer than the eight tokens that tokenizer.json allows" * repeats
    assert tokenize(tokenizer_folder, TextInput(text, special)) == encode(text, special=special)


def test_a_chat_uses_the_models_template(tokenizer_folder):
    assert tokenize(tokenizer_folder, chat()) == encode("<s><user>hello\n<assistant>")


def test_a_template_file_overrides_the_configuration(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("file")
    assert tokenize(tmp_path, chat()) == encode("file")


def test_tools_choose_their_own_template(tmp_path):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    write_tokenizer(tmp_path, chat_template=named)
    assert tokenize(tmp_path, chat()) == encode("default")
    assert tokenize(tmp_path, chat(tools=[{"function": {"name": "f"}}])) == encode("tool_use")


def test_files_saved_on_windows_read_the_same(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert tokenize(tmp_path, chat()) == encode("<s><user>hello\n<assistant>")


PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, "b"]}]
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"z":1,"a":"<b>"}'}}


@pytest.mark.parametrize(
    ("template", "item", "text"),
    [
        ("{{ messages[0].content }}", chat(PARTS), "a\nb"),
        ("{% for p in messages[0]['content'] %}[{{ p.text }}]{% endfor %}", chat(PARTS), "[a][b]"),
        ("{% for p in messages[0].content | list %}{{ p.type }}{% endfor %}", chat(), "text"),
        (
            "{{ tools | tojson }}",
            chat(tools=[{"function": {"parameters": {"z": 1, "a": 2}, "name": "f", "x": 1}}]),
            '[{"type": "function", "function": '
            '{"name": "f", "description": null, "parameters": {"z": 1, "a": 2}}}]',
        ),
        (
            "{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments | tojson }}",
            chat([{"role": "assistant", "content": None, "tool_calls": [CALL]}]),
            '{"z": 1, "a": "<b>"}',
        ),
        ("{{ mood }}", chat(chat_template_kwargs={"mood": "calm"}), "calm"),
        (
            "{% generation %}a{% endgeneration %}{% for _ in 'xy' %}b{% break %}{% endfor %}",
            chat(),
            "ab",
        ),
    ],
)
def test_a_template_gets_what_vllm_would_give_it(tokenizer_folder, template, item, text):
    assert tokenize(tokenizer_folder, item, template) == encode(text)


@pytest.mark.parametrize(
    ("template", "item"),
    [
        ("{{ raise_exception('no') }}", chat()),
        ("{{ ''.__class__.__mro__ }}", chat()),
        (None, chat(chat_template="{{ 1 }}")),
        (None, chat(continue_final_message=True)),
        (None, chat(tools=["not a tool"])),
    ],
)
def test_the_rest_is_left_to_the_engine(tokenizer_folder, template, item):
    assert tokenize(tokenizer_folder, item, template) is None


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(ValueError, match="no such folder"):
        load_tokenizer(str(tmp_path / "missing"))
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(ValueError, match="line 2 of the chat template"):
        ChatTemplate("fine\n{% if %}")


def test_the_built_in_tokenizer_has_a_token_for_each_byte():
    tokenizer, text = load_tokenizer("tiny"), "".join(map(chr, range(0x250))) + " € \U0001f6a2"
    tokens = memoryview(tokenizer.encode(TextInput(f"{text}<|im_end|>", True))).cast("I").tolist()
    assert tokens == [*text.encode(), 257]
    assert tokenizer.decode([*tokens, 49_151], skip_special=True) == text
    assert tokenizer.decode([257], skip_special=False) == "<|im_end|>"
