"""The test checkpoints, and the choice of the logits that are recorded for them."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kvatlas.tokenization import bytewise

FOLDER = Path(__file__).parent.parent / "data" / "models"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sample(vocabulary, length=200, seed=0):
    """Return reproducible random token ids."""
    return np.random.RandomState(seed).randint(vocabulary, size=length).tolist()


def positions(length):
    """Return the recorded positions of a prompt, among them those at the edge of a tile."""
    return [0, 1, 20, 21, 63, 64, 65, 150, length - 2, length - 1]


def columns(vocabulary):
    """Return the token ids whose logits are recorded."""
    return np.unique([*range(260), *range(0, vocabulary, 512)])


def with_tokenizer(name, parent):
    """Copy a checkpoint into `parent`, and add a tokenizer so that a worker can serve it."""
    folder = Path(shutil.copytree(FOLDER / name, parent / name))
    for file, text in bytewise.files().items():
        (folder / file).write_text(text)
    return folder


def write_smol_adapter(folder):
    """Write a random LoRA adapter for SmolLM2, and return its folder."""
    rng = np.random.RandomState(0)
    tensors = {}
    for layer in range(30):
        for name, outputs in (("self_attn.q_proj", 576), ("self_attn.v_proj", 192)):
            key = f"base_model.model.model.layers.{layer}.{name}"
            for factor, shape in (("A", (4, 576)), ("B", (outputs, 4))):
                tensors[f"{key}.lora_{factor}.weight"] = rng.normal(0, 0.05, shape).astype("f4")
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
