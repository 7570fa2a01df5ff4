"""A CPU's forward passes, of prompts and single rows alike, repeated from recordings."""

import logging
import re
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from omni.kernels.callbacks import UnrecordableError, if_wanted, in_python
from omni.kernels.errors import largest_error
from omni.kernels.interface import BLOCK_SIZE, HostKernels, PagedBatch, SequenceSpan
from omni.models.adapters import NO_ADAPTER, AdaptedRows
from omni.models.interface import Model, NoVisitor, Visitor, coordinates_of, with_media
from omni.program.sites import layer_site
from omni.runner.inputs import Padding

logger = logging.getLogger(__name__)

Recording = Callable[[int, Container[str]], None]

_EAGER_STEPS = 3  # of a new kind, before it is recorded, which takes about as long as they did
_MAX_RECORDINGS = 16
_TOLERANCE = 1e-3  # of a row's norm


@cache
def _family(site: str) -> str:
    """The same for a site in every block."""
    return re.sub(r"\d+", "", site)


_LAYERS = frozenset([_family(layer_site(0))])


class _Kind(NamedTuple):
    """What a recording can do: the families of sites that it can pause at, and those that it lets the pause edit."""

    visited: frozenset[str]
    edited: frozenset[str] = frozenset()
    adapts: bool = False


class _Pauses(NamedTuple):
    """The `Visitor` of a trace."""

    sites: Collection[str]
    edited: Collection[str]
    show: Callable[[str, Tensor], None]

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if_wanted(site, self.show, site, rows)
        return rows


class Replays:
    """A replay pauses only at the sites that its step reads or edits, and shows those to the step's own visitor."""

    def __init__(self, model: Model, max_rows: int, max_model_len: int, padding: Padding, sites: Iterable[str]) -> None:
        """Raises if the model can't be replayed. The first recording can pause at any layer, and at these sites."""
        decoder = model.decoder
        self.max_rows, self._model, self._padding = max_rows, model, padding
        self._kernels = cast(HostKernels, model.weights.kernels)
        self._table_width = -(-max_model_len // BLOCK_SIZE)
        self._sites = [*map(layer_site, range(decoder.num_layers + 2)), *decoder.sites.widths]
        self._step: tuple[Tensor, PagedBatch, Visitor]
        self._plain = _Kind(_LAYERS.union(map(_family, sites)))
        self._recordings: LRUCache[_Kind, Recording | None] = LRUCache(_MAX_RECORDINGS)
        self._num_eager_steps: LRUCache[_Kind, int] = LRUCache(_MAX_RECORDINGS**2)
        self._recordings[self._plain] = self._record(self._plain)

    def forget(self) -> None:
        """The weights have moved."""
        self._recordings.clear()
        self._num_eager_steps.clear()

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, *, may_replay: bool = True) -> Tensor:
        """As `Decoder.forward`. The result lasts until the next call."""
        adapted, decoder = self._model.weights.adapted, self._model.decoder
        visited = self._plain.visited.union(map(_family, visitor.sites))
        edited = frozenset(map(_family, visitor.edited))
        may_replay = may_replay and not (adapted and adapted.norms)
        if not may_replay or (recording := self._recording_for(_Kind(visited, edited, adapted is not None))) is None:
            with self._kernels.lowered():
                return decoder.forward(inputs, batch, visitor)
        decoder.expect(batch)
        self._step = inputs, batch, visitor
        recording(inputs.shape[0], visitor.sites)
        return self._final

    def verify(self) -> None:
        """A prompt and a single row after it must give what they do without a recording. No request may be running."""
        decoder, (_, block, state) = self._model.decoder, self._padding
        length = min(BLOCK_SIZE, decoder.max_positions, self.max_rows + 1)
        prompt = torch.arange(length, dtype=torch.int32) + decoder.vocab_size // 8
        results = []
        for may_replay in True, False:
            if decoder.recurrent is not None:
                decoder.recurrent.copy(None, state)
            for first, end in pairwise(sorted({0, length - 1, length})):
                token_ids = prompt[first:end]
                batch = PagedBatch.of([SequenceSpan(first, end - first, 0, state)], torch.tensor([[block]]), token_ids)
                final = self.forward(decoder.embed(token_ids), batch, NoVisitor(), may_replay=may_replay)
                results.append(final.clone())
        if not (error := largest_error(*torch.cat(results).chunk(2))) <= _TOLERANCE:
            raise UnrecordableError(f"its replay differs from the eager step by {error:.2g} of a row's norm")

    def _recording_for(self, kind: _Kind) -> Recording | None:
        if (recording := self._recordings.get(kind)) is None and kind not in self._recordings:
            self._num_eager_steps[kind] = count = self._num_eager_steps.get(kind, 0) + 1
            if count <= _EAGER_STEPS:
                return None
            del self._num_eager_steps[kind]
            try:
                recording = self._record(kind)
            except Exception as fault:  # a model's code can raise anything, and the eager step may still work
                logger.warning("steps that visit %s are not replayed: %r", ", ".join(sorted(kind.visited)), fault)
            self._recordings[kind] = recording
        return recording

    def _record(self, kind: _Kind) -> Recording:
        decoder, (_, block, state) = self._model.decoder, self._padding
        sites, edited = ({site for site in self._sites if _family(site) in each} for each in kind[:2])

        def prepare(num_rows: int) -> AbstractContextManager[None]:
            """Each row is a sequence of its own, in the block and the state that no request owns."""
            spans, token_ids = [SequenceSpan(0, 1, row, state) for row in range(num_rows)], torch.ones(num_rows).int()
            batch = PagedBatch.of(spans, torch.full((num_rows, 1), block), token_ids)
            self._step = decoder.embed(token_ids), batch, NoVisitor()
            adapted = AdaptedRows([], np.full(num_rows, NO_ADAPTER), torch.from_numpy)
            return self._model.weights.adapting(adapted if kind.adapts else None)

        def run() -> None:
            like, given, _ = self._step
            inputs, ints = torch.empty_like(like), partial(torch.empty, dtype=torch.int32)
            token_ids, positions, slots = (ints(len(like)) for _ in range(3))
            starts, tables = ints(len(like) + 1), ints(len(like), self._table_width)
            context_lens = positions  # a CPU's kernels never read them
            batch = PagedBatch(positions, slots, starts, context_lens, tables, self.max_rows, token_ids, given.spans)
            in_python(self._fill, inputs, token_ids, positions, slots, starts, tables)
            if axes := self._model.rope_axes:
                batch = with_media(batch, coordinates=in_python(self._coordinates, axes))
            in_python(self._keep, decoder.forward(inputs, batch, _Pauses(sites, edited, self._show)))

        return self._kernels.record(prepare, run, self.max_rows)

    def _fill(self, *tensors: Tensor) -> None:
        """A recording has a sequence for each row, and those that the step lacks are empty."""
        given, batch, _ = self._step
        inputs, token_ids, positions, slots, starts, tables = map(Tensor.numpy, tensors)
        assert batch.token_ids is not None
        inputs[:], token_ids[:] = given.numpy(), batch.token_ids.numpy()
        positions[:], slots[:] = batch.positions.numpy(), batch.slots.numpy()
        count, width = batch.block_tables.shape
        starts[: count + 1], starts[count:] = batch.query_starts.numpy(), len(inputs)
        tables[:count, :width] = batch.block_tables.numpy()[:, : self._table_width]

    def _coordinates(self, num_axes: int) -> Tensor:
        """Text has its position on every axis."""
        return coordinates_of(self._step[1]).float().expand(num_axes, -1).contiguous()

    def _show(self, site: str, rows: Tensor) -> None:
        self._step[2].visit(site, rows)

    def _keep(self, final: Tensor) -> None:
        self._final = final
