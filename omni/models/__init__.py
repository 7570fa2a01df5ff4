"""Language models, embedding models and media encoders, over packed rows."""

from omni.models.config import checkpoint_dtype
from omni.models.loader import load_model

__all__ = ["checkpoint_dtype", "load_model"]
