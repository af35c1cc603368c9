"""The built-in tiny models have a token for each byte, and ChatML's two markers."""

import json
from functools import cache

TURN_START = 256
TURN_END = 257

_TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}\
<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@cache
def files() -> dict[str, str]:
    """Return the tokenizer's files by name, as a model's folder would hold them."""
    # A byte-level vocabulary writes each invisible byte as a character above 255.
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    vocabulary = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
    markers = {"<|im_start|>": TURN_START, "<|im_end|>": TURN_END}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": text, "special": True, **flags}
            for text, number in markers.items()
        ],
        "pre_tokenizer": {**byte_level, "use_regex": True},
        "decoder": {**byte_level, "use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary | markers, "merges": []},
    }
    config = {"chat_template": _TEMPLATE, "eos_token": "<|im_end|>"}
    return {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(config)}
