"""A real tokenizer that needs no download, with one token for each ASCII character."""

import json

BOS = 128
UNKNOWN = 129

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<{{ message.role }}>{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ "\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""

TEMPLATE_WITH_TOOLS = TEMPLATE.replace(
    "{{ bos_token }}", "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
)


def encode(text, *, special=False):
    """Return the tokens that the tokenizer must give for a text."""
    text = text.replace("<s>", chr(BOS))
    tokens = [min(ord(character), UNKNOWN) for character in text]
    return [BOS, *tokens] if special else tokens


def write_tokenizer(folder, **config):
    """Write the tokenizer's files. `config` adds to tokenizer_config.json."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"id": "A", "type_id": 0}
    definition = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": None,
        "added_tokens": [{"id": BOS, "content": "<s>", "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": None,
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {**{chr(i): i for i in range(128)}, "<s>": BOS, "<unk>": UNKNOWN},
            "merges": [],
        },
    }
    config = {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE, **config}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
