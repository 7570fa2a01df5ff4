"""Hidden states as a torch data set, straight from a server. This package needs torch."""

from omni.data.dataset import StateDataset
from omni.data.shuffling import StateBatch

__all__ = ["StateBatch", "StateDataset"]
