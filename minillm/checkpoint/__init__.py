"""Hugging Face checkpoints as they are downloaded: finding them, loading them strictly, and saving them."""

from minillm.checkpoint.loading import load, load_model, load_tokenizer
from minillm.checkpoint.saving import fingerprint, save

__all__ = ["fingerprint", "load", "load_model", "load_tokenizer", "save"]
