"""A type of model that reads or writes more than text, made to look like one that doesn't.

The code that batches a language model, finds its sites and checks it at start-up then serves this one too.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from omni.checkpoint import Checkpoint
from omni.models.interface import Model
from omni.models.live_weights import LiveWeights


class Family(ABC):
    class_name: str  # in transformers
    class_options: Mapping[str, Any] = {}  # for its constructor
    tensor_prefix = ""  # of its part of the checkpoint
    spare_tensors: Sequence[str] = ()  # patterns of the names that its checkpoints hold for other programs
    folds = 1  # as in `EncoderInfo`

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self.checkpoint = checkpoint
        self.config = config  # of that class
        self.module: Any = None
        self.live: LiveWeights

    def disguise(self, module: Any) -> None:
        """From now on the module must take token ids and give logits, as a language model does."""
        self.module = module

    def hook(self) -> None:  # noqa: B027
        """Once its products are ours."""

    @abstractmethod
    def complete(self, model: Model) -> Model:
        """Add what the disguise left out, once the rest has passed its checks."""
