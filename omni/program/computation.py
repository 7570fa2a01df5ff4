"""All that a runner is told of a request, once: its input, the formulas that edit and read it, and how it samples."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgspec
import numpy as np

from omni.options.bans import Bans
from omni.options.sampling import SAMPLING_DTYPE, Sampling
from omni.program.formula import Formula
from omni.program.readout import Readout
from omni.program.sites import ALIGNMENT, LOGITS, ROUTED_EXPERTS, Site
from omni.program.source import Source, check_one_half
from scheduling.table import indices_of

if TYPE_CHECKING:
    from omni.guided.constraint import Constraint
    from omni.models.adapters import DeviceAdapter
    from omni.models.speech.speaker import Utterance
    from omni.program.gradient import GradientQuery

NO_TOKEN = -1  # the id at a position that was given as a row, or that is an encoder's
_SEEDS = random.Random()  # our own, which no model's code can seed


class CrossStates(NamedTuple):
    """Media that a model reads by cross-attention. It shapes every position of its request."""

    states: np.ndarray
    visible: np.ndarray  # which of its tiles the positions from its own on attend to


class InputRows(msgspec.Struct, frozen=True):
    """Rows that stand in place of the tokens' embeddings."""

    positions: Sequence[int]  # ascending
    digest: bytes  # of everything that decides the rows
    # A float32 array `[layers, positions, hidden]`: the rows, then what to add at layers 1, 2, ... Until the backend
    # has encoded it, a piece of media.
    content: Any
    bidirectional: Sequence[range] = ()  # runs of positions that see one another, so that no span may end inside one
    # For multimodal RoPE, `[axes, n]`: what is added to each position from its first on. The last holds from there.
    shifts: np.ndarray | None = None
    cross: CrossStates | None = None


class Rules(Protocol):
    """What a model itself allows as its next token."""

    def apply(self, logits: Any, token_ids: Sequence[int]) -> None:
        """In place, on the row that follows these tokens of the whole sequence."""


@dataclass
class Edit:
    """The model goes on from a formula's result, at some positions of one stage of a site."""

    site: Site
    formula: Formula
    positions: Sequence[int]  # ascending

    def __post_init__(self) -> None:
        if self.site.visited_as == ROUTED_EXPERTS:
            raise ValueError(f"{ROUTED_EXPERTS!r} can only be read: to change the routing, edit router_logits")
        if self.site.visited_as == ALIGNMENT:
            raise ValueError(f"{ALIGNMENT!r} can only be read: to change what attention adds, edit cross_attn_out")
        check_one_half([self.site, *self.formula.sites])
        # Now, so that the step loop never hashes a large steer.
        self.digest = blake2b(repr((self.site.name, self.positions)).encode() + self.formula.digest).digest()
        self.earlier_sites = {each.name for each in self.formula.sites if each.visited_as != self.site.visited_as}


@dataclass(eq=False)
class Computation:
    request_id: str
    token_ids: list[int]  # the prompt. A runner adds to its own copy the tokens that it will need again
    sampling: Sampling
    _: KW_ONLY
    input_rows: Sequence[InputRows] = ()
    source: Source | None = None
    second_text: int | None = None  # the position from which a pair's tokens are of the second type
    edits: Sequence[Edit] = ()  # in the order in which those at one site apply
    readouts: Mapping[int, Readout] = field(default_factory=dict)  # by the key of each one's format
    adapter: "DeviceAdapter | None" = None
    constraint: "Constraint | None" = None
    bans: Bans | None = None
    rules: Rules | None = None
    utterance: "Utterance | None" = None  # of a model that speaks
    last_layer: int | None = None  # the deepest that is needed, if the rest can be skipped
    gradient: "GradientQuery | None" = None
    seed: int = field(default_factory=partial(_SEEDS.getrandbits, 63))  # used if `sampling` has none

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.seed = self.seed if self.sampling.seed is None else self.sampling.seed

    @property
    def sampling_record(self) -> tuple[float, ...]:
        is_masked = any(each is not None for each in (self.constraint, self.bans, self.rules))
        return self.sampling.as_record(self.seed, is_masked=is_masked)

    @property
    def runs(self) -> list[range]:
        """Of positions that see one another."""
        return [range(self.origin)] if self.source else [run for rows in self.input_rows for run in rows.bidirectional]

    @property
    def origin(self) -> int:
        """Where the position lies that its client knows as 0."""
        return self.source.origin if self.source else 0

    def cache_keys(self) -> list[tuple[int, bytes]]:
        """Whatever besides tokens shapes its rows, each from some position on."""
        keys = [(0 if rows.cross else rows.positions[0], rows.digest) for rows in self.input_rows]
        # Each with its place in the list, since edits that begin in different blocks may still meet.
        edits = [edit for edit in self.edits if edit.site.name != LOGITS]
        keys += [(edit.positions[0], b"%d " % index + edit.digest) for index, edit in enumerate(edits)]
        if self.source is not None:
            keys.append((0, self.source.digest))
        if self.utterance is not None:  # a frame's token doesn't say which frame it is
            keys.append((self.num_prompt_tokens, b"frames of " + self.request_id.encode()))
        if self.last_layer is not None:
            keys.append((0, b"depth %d" % self.last_layer))
        if self.adapter is not None:
            keys.append((0, self.adapter.digest))
        return keys


class ComputationTable:
    """A runner's own copies, by each request's slot. They lie in columns, so that a step needs no loop over them."""

    def __init__(self) -> None:
        self.members = np.empty(0, object)
        self.sampling = np.empty(0, SAMPLING_DTYPE)
        self._is_special = np.empty(0, bool)

    def add(self, slot: int, computation: Computation) -> None:
        if slot >= len(self.members):
            columns = self.members, self.sampling, self._is_special
            grown = (np.concatenate([each, np.empty(slot + 1, each.dtype)]) for each in columns)
            self.members, self.sampling, self._is_special = grown
        own = self.members[slot] = replace(computation, token_ids=list(computation.token_ids))
        self.sampling[slot] = own.sampling_record
        has_input = own.input_rows or own.source or own.utterance
        self._is_special[slot] = bool(has_input or own.edits or own.adapter or own.last_layer is not None)

    def remove(self, slot: int) -> None:
        self.members[slot] = None

    def special(self, slots: np.ndarray) -> dict[int, Computation]:
        """By index: those that do more than pass their tokens through the whole model."""
        return {index: self.members[slots[index]] for index in indices_of(self._is_special[slots])}
