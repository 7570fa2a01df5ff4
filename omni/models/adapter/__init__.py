"""Runs transformers' own decoders on our paged attention, after checking that this changes nothing."""

from omni.models.adapter.loader import load_adapter

__all__ = ["load_adapter"]
