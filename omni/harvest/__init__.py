"""Hidden states of a corpus, written to disk and read back. Importing this loads neither torch nor `datasets`."""

from omni.harvest.formats.shards import load_states

__all__ = ["load_states"]
