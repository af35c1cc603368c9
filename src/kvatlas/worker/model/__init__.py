"""Language models in NumPy, in float32, from Hugging Face checkpoints."""
