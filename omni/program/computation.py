"""All that a runner is told of a request, once: its input, the programs that edit and read it, and how it samples."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from omni.options.sampling import SAMPLING_DTYPE, Sampling
from omni.program.device import Array, Device
from omni.program.program import Program
from omni.program.sites import Site
from scheduling.delivery.reader import NO_ROWS, RowFormat
from scheduling.table import indices_of

if TYPE_CHECKING:
    from omni.guided.constraint import Constraint
    from omni.models.adapters import DeviceAdapter

NO_TOKEN = -1  # the id at a position that was given as a row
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


@dataclass
class Edit:
    """A program that writes the site that it reads, and where it applies."""

    program: Program
    positions: Sequence[int]  # ascending

    def __post_init__(self) -> None:
        # Now, so that the step loop never hashes a large steer.
        self.digest = blake2b(repr(self.positions).encode() + self.program.digest).digest()


@dataclass(frozen=True)
class Readout:
    """The programs whose results a reader gets. Their rows are stacked, or lie side by side if their widths differ."""

    programs: tuple[Program, ...] = ()
    format: RowFormat = NO_ROWS

    @cached_property
    def sites(self) -> list[Site]:
        return [site for program in self.programs for site in program.sites]

    @cached_property
    def num_inner_planes(self) -> int:
        """Those that are no layer's."""
        layers = {site.name for site in self.sites if site.layer is not None}
        return sum(name not in layers for name, _ in self.format.planes)

    @cached_property
    def uses_head(self) -> bool:
        return any(program.uses_head for program in self.programs)

    @cached_property
    def cost(self) -> int:
        """Of one position. Pooled rows are summed first, so the programs see only a few."""
        return 0 if self.format.pools else sum(program.cost for program in self.programs)

    def run(self, device: Device, planes: Array, sum_indices: np.ndarray | None = None) -> Array:
        """From `[planes, rows, plane width]` to `[depth, rows, width]`."""
        if sum_indices is not None:
            planes = device.sum_runs(planes, sum_indices)
        (_, num_rows, plane_width), start, results = planes.shape, 0, []
        if len(first := self.programs[0].operations) == len(self.programs) == 1 and first[0].width() == plane_width:
            return planes  # as for most captures
        for program in self.programs:
            inputs = []
            for read in program.reads:
                stop = start + program.depth * len(read.sites[0].planes(plane_width))
                by_site = planes[start:stop].reshape(program.depth, -1, num_rows, plane_width)
                inputs.append(by_site.swapaxes(1, 2).reshape(program.depth * num_rows, -1)[:, : read.width()])
                start = stop
            results.append(program.run(device, inputs).reshape(program.depth, num_rows, -1))
        if self.format.widths:
            return device.xp.concatenate([rows for result in results for rows in result], axis=1)[None]
        return device.xp.concatenate(results)  # even of one, which may be a view of wider planes


@dataclass(eq=False)
class Computation:
    request_id: str
    token_ids: list[int]  # the prompt. A runner adds to its own copy the tokens that it will need again
    sampling: Sampling
    _: KW_ONLY
    input_rows: Sequence[InputRows] = ()
    edits: Sequence[Edit] = ()  # in the order in which those at one site apply
    readouts: Mapping[int, Readout] = field(default_factory=dict)  # by the key of each one's format
    adapter: "DeviceAdapter | None" = None
    constraint: "Constraint | None" = None
    last_layer: int | None = None  # the deepest that is needed, if the rest can be skipped
    seed: int = field(default_factory=partial(_SEEDS.getrandbits, 63))  # used if `sampling` has none

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.seed = self.seed if self.sampling.seed is None else self.sampling.seed

    @property
    def sampling_record(self) -> tuple[float, ...]:
        return self.sampling.as_record(self.seed, is_guided=self.constraint is not None)

    @property
    def runs(self) -> list[range]:
        """Of positions that see one another."""
        return [run for rows in self.input_rows for run in rows.bidirectional]

    def cache_keys(self) -> list[tuple[int, bytes]]:
        """Whatever besides tokens shapes its rows, each from some position on."""
        keys = [(0 if rows.cross else rows.positions[0], rows.digest) for rows in self.input_rows]
        # Each with its place in the list, since edits that begin in different blocks may still meet.
        keys += [(edit.positions[0], b"%d " % index + edit.digest) for index, edit in enumerate(self.edits)]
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
        self._is_special[slot] = bool(own.input_rows or own.edits or own.adapter or own.last_layer is not None)

    def remove(self, slot: int) -> None:
        self.members[slot] = None

    def special(self, slots: np.ndarray) -> dict[int, Computation]:
        """By index: those that do more than pass their tokens through the whole model."""
        return {index: self.members[slots[index]] for index in indices_of(self._is_special[slots])}
