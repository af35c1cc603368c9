"""A real tokenizer that needs no download: one token per ASCII character."""

import json

BOS, UNKNOWN = 128, 129

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<{{ message.role }}>{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ "\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""

TEMPLATE_WITH_TOOLS = TEMPLATE.replace(
    "{{ bos_token }}", "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
)


def encode(text, *, special=False):
    """What the tokenizer must give."""
    text = text.replace("<s>", chr(BOS))
    return [BOS] * special + [min(ord(character), UNKNOWN) for character in text]


def write_tokenizer(folder, **config):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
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
