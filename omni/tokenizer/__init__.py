"""Text to tokens and back."""

from omni.tokenizer.interface import TextDecoder, Tokenizer

__all__ = ["TextDecoder", "Tokenizer"]
