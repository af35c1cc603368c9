"""Loads language models from Hugging Face checkpoints, and runs them in NumPy in float32."""
