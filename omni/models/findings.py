"""What the start-up checks of one of transformers' models found. A later launch can go by it, and skip them."""

import msgspec

from omni.media.parts import Kind
from omni.program.sites import Reruns


class MediaFindings(msgspec.Struct):
    token_ids: set[int]  # whose rows media replaces
    lone_kinds: set[Kind]
    bidirectional_kinds: set[Kind]
    bidirectional_modules: set[str]  # the attention modules in which a picture's rows see one another
    needs_only_rows: bool  # whether any decoder can take this media, as rows in place of embeddings
    needs_cross_attention: bool
    rope_axes: int


class Findings(msgspec.Struct):
    """Filled in as the checks go."""

    read_weights: set[str]  # that the model uses otherwise than as a linear layer's own
    has_bare_head: bool
    media: MediaFindings | None = None
    failures: dict[int, str] = {}  # by their place among the ways to run it
    is_settled: bool = True  # not if one of those crashed, which may have been for want of memory
    parity_error: float = 0.0
    refusals: dict[str, str] = {}
    steady_sites: list[str] = []
    reruns: Reruns | None = None
