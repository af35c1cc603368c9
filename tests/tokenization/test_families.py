"""The families of models that need more than tokenizer.json and a chat template.

Mistral and gpt-oss are tested with the real vocabularies that their libraries contain. The expected
prompts are those that vLLM 0.33.0 makes of the same chats.
"""

import base64
import datetime
import importlib.metadata
import json
import shutil
import sys
from array import array
from importlib.resources import files

import huggingface_hub
import openai_harmony
import pytest

from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.engines import ENGINES
from kvatlas.engines.prompts.rules import ServerOptions
from kvatlas.tokenization.families import gpt_oss, kimi, mistral
from kvatlas.tokenization.files import ModelFiles
from kvatlas.tokenization.problems import TokenizerError
from kvatlas.tokenization.template import ChatTemplate
from kvatlas.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer import encode, write_tokenizer

HELLO = ChatInput([{"role": "user", "content": "hello"}])
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = {"id": "call_0123456789", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
AGENT_TURN = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "dry"},
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def ids(tokens):
    return array("I", tokens).tolist()


def prompt(tokenizer, chat):
    return tokenizer.decode(ids(tokenizer.encode(chat)), skip_special=False)


def write_model(folder, architecture):
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    return str(folder)


def write_mistral(folder, bundled="tekken_240911.json", name="tekken.json"):
    shutil.copy(files("mistral_common") / "data" / bundled, folder / name)
    (folder / "consolidated.safetensors").touch()
    return str(folder)


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    return load_tokenizer(write_mistral(write_tokenizer(tmp_path_factory.mktemp("mistral"))))


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("tekken.json tokenizer.json consolidated.safetensors", "tekken.json"),
        ("tekken.json tokenizer.json consolidated-00001-of-00002.safetensors", "tekken.json"),
        ("tekken.json tokenizer.json model.safetensors", None),
        ("tekken.json tokenizer.model.v7", "tekken.json"),
        ("tokenizer.model tokenizer.model.v3", "tokenizer.model.v3"),
        ("tokenizer.model tokenizer.json consolidated.safetensors", None),
    ],
)
def test_mistrals_own_format_is_chosen_as_vllm_chooses_it(names, chosen):
    assert mistral.choose_file(names.split()) == chosen


def test_a_mistral_text_starts_with_bos_and_cannot_spell_a_control_token(tekken):
    assert ids(tekken.encode(TextInput("Hello", True))) == [1, 22177]
    assert min(ids(tekken.encode(TextInput("<s>[INST]", False)))) >= 1000


def test_a_mistral_chat_keeps_the_end_of_each_call_id(tekken):
    assert prompt(tekken, ChatInput(AGENT_TURN, TOOLS)) == (
        '<s>[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "weather", '
        f'"description": "", "parameters": {json.dumps(PARAMETERS)}}}}}][/AVAILABLE_TOOLS]'
        "[INST]Be brief.\n\nRain?[/INST]"
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Bern"}, "id": "123456789"}]</s>'
        '[TOOL_RESULTS]{"content": "dry", "call_id": "123456789"}[/TOOL_RESULTS]'
    )


def test_mistrals_library_is_never_given_an_image_to_fetch(tekken):
    with pytest.raises(ValueError, match="only text is supported"):
        tekken.encode(ChatInput([{"role": "user", "content": [IMAGE]}]))


def test_older_mistral_models_use_sentencepiece(tmp_path):
    bundled = "mistral_instruct_tokenizer_241114.model.v7"
    tokenizer = load_tokenizer(write_mistral(tmp_path, bundled, "tokenizer.model.v7"))
    chat = ChatInput([{"role": "developer", "content": "a"}, *HELLO.messages])
    assert prompt(tokenizer, chat) == "<s>[SYSTEM_PROMPT]▁a[/SYSTEM_PROMPT][INST]▁hello[/INST]"


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("gpt-oss"))
    return load_tokenizer(write_model(folder, "GptOssForCausalLM"))


def harmony_prompt(tokenizer, chat, owner=None):
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    return encoding.decode(ids(tokenizer.encode(chat, owner)))


def test_gpt_oss_gets_tools_and_calls_in_the_harmony_format(harmony):
    dates = [datetime.date.today()]
    text = harmony_prompt(
        harmony, ChatInput(AGENT_TURN, TOOLS, variables={"reasoning_effort": "low"})
    )
    dates.append(datetime.date.today())
    system, _, rest = text.partition("<|end|>")
    assert any(f"Current date: {date}\n\nReasoning: low" in system for date in dates)
    assert system.endswith("must go to the commentary channel: 'functions'.")
    assert rest == (
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\ntype weather = (_: {\ncity?: string,\n}) => any;\n\n"
        "} // namespace functions<|end|><|start|>user<|message|>Rain?<|end|>"
        "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
        '{"city": "Bern"}<|call|>'
        "<|start|>functions.weather<|channel|>commentary to=assistant<|message|>dry<|end|>"
        "<|start|>assistant"
    )


def test_gpt_oss_gets_its_jinja_template_on_sglang(harmony):
    chat = ENGINES["sglang"].prompt_rules.convert(HELLO, ServerOptions())
    assert ids(harmony.encode(chat)) == encode("<s><user>hello\n<assistant>")


def test_gpt_oss_keeps_only_the_reasoning_after_its_last_answer(harmony):
    messages = [
        *HELLO.messages,
        {"role": "assistant", "content": "answer", "reasoning": "old thought"},
        *HELLO.messages,
        {"role": "assistant", "reasoning": "new thought", "tool_calls": [CALL]},
    ]
    text = harmony_prompt(harmony, ChatInput(messages))
    assert "old thought" not in text
    assert "<|channel|>final<|message|>answer<|end|>" in text
    assert "<|channel|>analysis<|message|>new thought<|end|>" in text


def test_a_harmony_message_is_reused_only_for_its_owner(harmony, monkeypatch):
    encoded = []
    monkeypatch.setattr(gpt_oss, "_refuse_if_slow", encoded.append)
    counts = []
    for owner in "alice", "bob", "alice", None, None:
        harmony.encode(HELLO, owner)
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 4]


@pytest.mark.parametrize("unit", ["a", " ", "=", "a\u0301", "word " * 20])
def test_what_would_stall_harmony_is_left_to_the_workers(harmony, unit):
    def as_message(text):
        return ChatInput([{"role": "user", "content": text}])

    tool = {"function": {"name": "f", "description": unit * 2000}}
    assert harmony.tokenize(as_message(unit * 200)) is not None
    assert harmony.tokenize(as_message(unit * 2000)) is None
    assert harmony.tokenize(ChatInput(HELLO.messages, [tool])) is None


def test_the_harmony_package_that_downloads_is_never_called(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name])
    monkeypatch.delattr(openai_harmony, "load_harmony_encoding")
    tokenizer = load_tokenizer(write_model(write_tokenizer(tmp_path), "GptOssForCausalLM"))
    assert "pip uninstall openai-harmony" in tokenizer.limitation.remedy


KIMI_MERGES = [b"aa", b"ab", b"aB", b"12", b"34", b"a\xe4"]
KIMI_END = 256 + len(KIMI_MERGES)
KIMI_TEMPLATE = (
    "{% if tools %}{{ tools | tojson(separators=(',', ':')) }}{% endif %}"
    "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
)


def write_kimi(folder, template=KIMI_TEMPLATE):
    vocabulary = [bytes([byte]) for byte in range(256)] + KIMI_MERGES
    lines = [f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(vocabulary)]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "added_tokens_decoder": {str(KIMI_END): {"content": "<|im_end|>"}},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code must not be run')")
    return str(folder)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("ab<|im_end|>", [257, KIMI_END]),
        (f"<|reserved_token_{KIMI_END + 1}|>", [KIMI_END + 1]),
        ("aB", [*b"aB"]),
        ("1234", [259, *b"34"]),
        ("a你", [*"a你".encode()]),
    ],
)
def test_kimi_splits_words_by_its_own_rules(tmp_path, text, tokens):
    assert ids(load_tokenizer(write_kimi(tmp_path)).encode(TextInput(text, True))) == tokens


def test_kimi_cuts_long_runs_and_long_texts():
    assert [*map(len, kimi._chunks("x " + "a" * 50_001 + " y"))] == [25_002, 25_000, 3]
    assert [*map(len, kimi._chunks("a " * 200_001))] == [400_000, 2]


def test_kimi_sorts_the_keys_of_tools(tmp_path):
    assert prompt(load_tokenizer(write_kimi(tmp_path)), ChatInput(HELLO.messages, TOOLS)) == (
        '[{"function":{"description":null,"name":"weather","parameters":'
        '{"properties":{"city":{"type":"string"}},"type":"object"}},"type":"function"}]'
        "hello<|im_end|>"
    )


def test_kimis_cached_turns_equal_the_whole_chat(tmp_path):
    tokenizer = load_tokenizer(write_kimi(tmp_path))
    messages = [{"role": "user", "content": "ab " * 2000}] * 3
    for end in 1, 2, 3:
        chat = ChatInput(messages[:end])
        assert tokenizer.encode(chat, "owner") == tokenizer.encode(chat)


def test_tools_that_only_kimis_code_can_render_are_left_to_the_workers(tmp_path):
    tokenizer = load_tokenizer(write_kimi(tmp_path, "{{ tools_ts_str }}" + KIMI_TEMPLATE))
    assert prompt(tokenizer, HELLO) == "hello<|im_end|>"
    assert tokenizer.tokenize(ChatInput(HELLO.messages, TOOLS)) is None


@pytest.mark.parametrize(
    "architecture",
    [
        "DeepseekV32ForCausalLM",
        "DeepseekV4ForCausalLM",
        "DeepseekV41ForCausalLM",
        "KimiK3ForConditionalGeneration",
        "InklingForCausalLM",
    ],
)
def test_chats_that_engines_render_in_code_are_left_to_them(tmp_path, architecture):
    tokenizer = load_tokenizer(write_model(write_tokenizer(tmp_path), architecture))
    assert ids(tokenizer.encode(TextInput("text", False))) == encode("text")
    assert not tokenizer.encodes_chats
    assert tokenizer.limitation.remedy is None
    with pytest.raises(ValueError, match="in their own code"):
        tokenizer.encode(HELLO)


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "DeepseekV4ForCausalLM", "Mistral"])
def test_a_given_template_replaces_the_familys_format(tmp_path, architecture):
    if architecture == "Mistral":
        write_mistral(tmp_path)
    source = write_model(write_tokenizer(tmp_path), architecture)
    assert ids(load_tokenizer(source, ChatTemplate("mine")).encode(HELLO)) == encode("mine")


@pytest.mark.parametrize(
    ("module", "write"), [("tiktoken", write_kimi), ("mistral_common", write_mistral)]
)
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, module, write):
    source = write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TokenizerError, match=r"kvatlas\[models\].*pip install '\.\[models\]'"):
        load_tokenizer(source)


def test_the_models_template_stands_in_for_a_missing_library(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "openai_harmony", None)
    tokenizer = load_tokenizer(write_model(write_tokenizer(tmp_path), "GptOssForCausalLM"))
    assert ids(tokenizer.encode(HELLO)) == encode("<s><user>hello\n<assistant>")
    assert "pip install '.[models]'" in caplog.text


def test_downloaded_files_are_listed_when_the_hub_does_not_answer(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no network")

    (tmp_path / "tekken.json").touch()
    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    assert ModelFiles("publisher/model").names() == ["tekken.json"]
