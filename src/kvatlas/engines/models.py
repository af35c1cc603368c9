"""The entries of an engine's `/v1/models`."""

from msgspec import Struct


class ServedModel(Struct, frozen=True):
    """A base model or a LoRA adapter that a worker serves."""

    id: str
    root: str | None = None
    """The Hugging Face name or the folder that the weights were loaded from."""
    parent: str | None = None
    """The base model, if this entry is a LoRA adapter."""
    max_model_len: int | None = None
    lora_int_id: int | None = None
    """The number under which a LoRA adapter is hashed. Only `kvatlas worker` lists it."""
