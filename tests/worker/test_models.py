"""Compares the models with transformers and PEFT, as tests/data/models/make.py recorded them."""

import json

import numpy as np
import pytest

from kvatlas import Prompt
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.model.checkpoint import fetch_checkpoint
from kvatlas.worker.model.lora import load_lora
from tests.support.inference import engine, language_model, run, sequence
from tests.support.models import (
    FOLDER,
    SMOL,
    columns,
    positions,
    sample,
    with_tokenizer,
    write_smol_adapter,
)
from tests.support.wire import scope

with np.load(FOLDER / "expected.npz") as stored:
    EXPECTED = dict(stored)


def largest_error(model, name, adapter=None, **options):
    """Return the largest error of a logit, with one prompt for each recorded position.

    The prompts share their batches with each other, and with a sequence that has no adapter.
    """
    size = language_model(model).config.vocab_size
    lora = None
    if adapter is not None:
        lora, _ = load_lora(str(adapter), language_model(model).projections())
    tokens = sample(size)
    asked = [sequence(tokens[: at + 1], 1, lora=lora, reuse=False) for at in positions(len(tokens))]
    run(engine(model, **options), sequence(tokens[::-1], 40, scope(salt="no adapter")), *asked)
    found = np.array([each.sampler.logits[0][columns(size)] for each in asked])
    return np.abs(found - EXPECTED[name]).max()


@pytest.mark.parametrize("budget", [512, 37, 2])
@pytest.mark.parametrize("model", ["llama", "qwen2", "qwen3", "granite", "tiny", "tiny-hybrid"])
def test_logits_are_those_of_transformers(model, budget):
    assert largest_error(model, model, budget=budget) < 1e-3


@pytest.mark.parametrize("model", ["llama", "granite"])
def test_logits_with_an_adapter_are_those_of_peft(model):
    assert largest_error(model, f"{model}-lora", FOLDER / f"{model}-lora", budget=100) < 1e-3
    assert np.abs(EXPECTED[model] - EXPECTED[f"{model}-lora"]).max() > 0.5


@pytest.mark.parametrize("model", ["qwen2-embedder", "qwen3-embedder"])
def test_an_embedding_is_the_last_hidden_state_of_transformers(model):
    done = run(
        engine(model, budget=90), EngineSequence(prompt=Prompt(sample(260), scope()), sampler=None)
    )
    assert np.abs(done.embedding - EXPECTED[model]).max() < 1e-3
    assert fetch_checkpoint(str(FOLDER / model)).is_embedder


def test_smollm2_with_and_without_an_adapter(request, tmp_path):
    if not request.config.getoption("--download"):
        pytest.skip("needs SmolLM2's weights from Hugging Face: --download")
    adapter = write_smol_adapter(tmp_path)
    errors = [
        largest_error(SMOL, "smol", device_bytes=1 << 28),
        largest_error(SMOL, "smol-lora", adapter, device_bytes=1 << 28),
    ]
    print(f"largest errors: {errors}")
    assert max(errors) < 1e-3


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_a_config_in_the_older_style_reads_the_same(tmp_path):
    folder = with_tokenizer("qwen2", tmp_path)
    scaling = {"type": "linear", "factor": 2.0}
    edit(folder / "config.json", rope_parameters=None, rope_scaling=scaling, layer_types=None)
    text = (folder / "config.json").read_text().replace(",", ",\r\n\r\n")
    (folder / "config.json").write_text(text, "utf-8-sig")
    assert largest_error(str(folder), "qwen2") < 1e-3


@pytest.mark.parametrize(
    ("model", "changes", "says"),
    [
        ("llama", {"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ("llama", {"quantization_config": {}}, "quantized"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "'yarn' is not supported"),
        ("llama", {"hidden_act": "gelu"}, "'gelu' is not supported"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"intermediate_size": 50}, r"gate_proj.weight has the shape \(48, 32\)"),
        ("llama", {"num_hidden_layers": 3}, "lack layers.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.*no place"),
        ("granite", {"num_local_experts": 8}, "mixture of experts"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, model, changes, says):
    folder = with_tokenizer(model, tmp_path)
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=says):
        fetch_checkpoint(str(folder)).load()


def test_damaged_or_missing_weights_are_named(tmp_path):
    weights = with_tokenizer("llama", tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or incomplete"):
        fetch_checkpoint(str(weights.parent)).load()
    weights.unlink()
    with pytest.raises(ValueError, match=r"it has no model\.safetensors"):
        fetch_checkpoint(str(weights.parent))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only the projections in this model's layers"):
        load_lora(str(FOLDER / "granite-lora"), language_model("llama").projections())
    folder = with_tokenizer("llama-lora", tmp_path)
    edit(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(ValueError, match="use_dora"):
        load_lora(str(folder), language_model("llama").projections())


def test_an_adapters_version_follows_its_effect(tmp_path):
    folder = with_tokenizer("llama-lora", tmp_path)
    projections = language_model("llama").projections()
    before = load_lora(str(folder), projections)[1]
    assert load_lora(str(FOLDER / "llama-lora"), projections)[1] == before
    edit(folder / "adapter_config.json", lora_alpha=5)
    assert load_lora(str(folder), projections)[1] != before
