"""Causal language models over packed rows and a paged KV cache."""

from omni.models.config import checkpoint_dtype
from omni.models.loader import load_decoder

__all__ = ["checkpoint_dtype", "load_decoder"]
