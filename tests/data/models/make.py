"""Makes the checkpoints in this folder, and records what transformers and PEFT compute.

From the repository's root, with torch, transformers, peft and kvatlas installed:

    python -m tests.data.models.make
"""

import shutil
import tempfile

import numpy as np
import peft
import torch
import transformers

from kvatlas.worker.model import tiny
from tests.support.models import FOLDER, SMOL, columns, positions, sample, write_smol_adapter

SMALL = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": 257,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
CONFIGS = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {**WINDOW, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {**WINDOW, "head_dim": 16, "tie_word_embeddings": True}),
    "qwen2-embedder": ("qwen2", {}),
    "qwen3-embedder": ("qwen3", {"head_dim": 16}),
    "granite": (
        "granitemoehybrid",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "position_embedding_type": "nope",
            "num_local_experts": 0,
            "shared_intermediate_size": 40,
            "mamba_n_heads": 4,
            "mamba_n_groups": 2,
            "mamba_d_state": 8,
            "mamba_chunk_size": 32,
            "mamba_proj_bias": True,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.7,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
}
ADAPTERS = {
    "llama": {"target_modules": "all-linear", "use_rslora": True},
    "granite": {
        "target_modules": ["in_proj", "v_proj", "input_linear"],
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"in_proj": 3},
    },
}
TYPES = {"qwen2": torch.float16, "llama": torch.float32}


def build(kind, fields, *, head=True):
    config = transformers.AutoConfig.for_model(kind, **fields)
    auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    return auto.from_config(config).eval()


def randomize(parameters):
    """Large weights and a slow decay: with the default ones, a stale state would not show."""
    for name, values in parameters:
        if name.endswith("A_log"):
            values.copy_(torch.linspace(-6, -1.5, len(values)))
        elif values.ndim == 1:
            values.normal_(1 if name.endswith(("weight", ".D")) else 0, 0.3)
        else:
            values.normal_(0, 1.2 / values.shape[-1] ** 0.5)


def record(model, name):
    size = model.config.vocab_size
    tokens = sample(size)
    output = model(torch.tensor([tokens]), use_cache=False)
    if "embedder" in name:
        return output.last_hidden_state[0, -1].numpy()
    return output.logits[0].numpy()[positions(len(tokens))][:, columns(size)]


def load(source, *, head=True):
    auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    return auto.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def main():
    torch.manual_seed(0)
    expected = {}
    for name, (kind, fields) in CONFIGS.items():
        head = "embedder" not in name
        model = build(kind, SMALL | fields, head=head)
        randomize(model.named_parameters())
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        shard = "30KB" if name == "qwen3" else "1GB"
        model.to(TYPES.get(name, torch.bfloat16)).save_pretrained(
            FOLDER / name, max_shard_size=shard
        )
        expected[name] = record(load(FOLDER / name, head=head), name)

    for name, options in ADAPTERS.items():
        adapted = peft.get_peft_model(
            load(FOLDER / name), peft.LoraConfig(r=4, lora_alpha=2, **options)
        )
        randomize(pair for pair in adapted.named_parameters() if "lora_" in pair[0])
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(FOLDER / f"{name}-lora", save_embedding_layers=False)
        (FOLDER / f"{name}-lora" / "README.md").unlink()
        expected[f"{name}-lora"] = record(adapted.eval(), name)

    for name, fields in tiny.CONFIGS.items():
        model = build(fields["model_type"], {k: v for k, v in fields.items() if k != "model_type"})
        for key, values in model.named_parameters():
            drawn = tiny.RandomWeights().take(key.removeprefix("model."), *values.shape)
            values.copy_(torch.from_numpy(drawn))
        expected[name] = record(model, name)

    expected["smol"] = record(load(SMOL), "smol")
    with tempfile.TemporaryDirectory() as folder:
        adapted = peft.PeftModel.from_pretrained(load(SMOL), write_smol_adapter(folder))
        expected["smol-lora"] = record(adapted.eval(), "smol")
    np.savez_compressed(FOLDER / "expected.npz", **expected)


if __name__ == "__main__":
    main()
