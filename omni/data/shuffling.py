"""One worker's rows as shuffled batches, each of which says where to go on from."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni.client.chunks import Result
from omni.errors import UnavailableError
from omni.runtime.tensors import as_tensor
from scheduling.capture import Layer

_PROMPT_INDICES, _POSITIONS, _TOKEN_IDS = range(3)


class Cursor(NamedTuple):
    """A worker's place: the row at which its buffer begins, and how much of that buffer has gone out."""

    num_prompts: int = 0  # of the worker's own, before the one that has that row
    num_rows: int = 0  # of that prompt, before that row
    num_batches: int = 0


class Worker(NamedTuple):
    number: int
    num_workers: int


class Computed(NamedTuple):
    number: int  # among the worker's own prompts
    prompt_index: int  # in the corpus
    result: Result


class StateBatch(NamedTuple):
    """Rows from many prompts. `hidden` maps each captured layer to a tensor `[rows, width]`.

    If the capture has `gradient_of`, `gradients` is shaped like `hidden`. Otherwise it is empty.
    For each row, `prompt_indices` has its prompt's index in the corpus, `positions` its position in that prompt, and
    `token_ids` the token there. `weights_id` names the weights that computed them.
    `worker` and `cursor` are for `StateDataset.advance`.
    """

    hidden: dict[Layer, Tensor]
    prompt_indices: Tensor
    positions: Tensor
    token_ids: Tensor
    weights_id: str | None
    worker: Worker
    cursor: Cursor
    gradients: dict[Layer, Tensor]


class ShuffleBuffer:
    """Fills to an exact count of rows, and then empties in a seeded order. So a `Cursor` is all that a resume needs."""

    def __init__(self, num_bytes: int, batch_size: int, skip_tokens: int, seed: Sequence[int], worker: Worker) -> None:
        self._num_bytes, self._batch_size, self._skip_tokens = num_bytes, batch_size, skip_tokens
        self._seed, self._worker = seed, worker
        self._hidden: dict[Layer, np.ndarray] = {}
        self._gradients: dict[Layer, np.ndarray] = {}
        self._labels = np.empty((0, 3), np.int64)
        self._weights_id: str | None = None

    def batches(self, results: Iterable[Computed], start: Cursor) -> Iterator[StateBatch]:
        """`results` are the worker's prompts from `start` on."""
        num_filled, first = 0, start.num_rows
        for number, index, result in results:
            self._weights_id = same_weights(self._weights_id, result.weights_id)
            first = max(first, int(result.positions.searchsorted(self._skip_tokens)))
            while first < len(result.positions):
                count = self._copy(index, result, first, num_filled)
                first, num_filled = first + count, num_filled + count
                if num_filled == len(self._labels):
                    yield from self._shuffled(num_filled, start, following := Cursor(number, first))
                    num_filled, start = 0, following
            first = 0
        yield from self._shuffled(num_filled, start, None)

    def _copy(self, index: int, result: Result, first: int, place: int) -> int:
        """As many of the result's rows from `first` on as fit. Gives their count."""
        if not self._hidden:
            self._allocate(result)
        count = min(len(result.positions) - first, len(self._labels) - place)
        source, target = slice(first, first + count), slice(place, place + count)
        for buffers, arrays in (self._hidden, result.hidden), (self._gradients, result.gradients):
            for layer, buffer in buffers.items():
                buffer[target] = arrays[layer][source]
        labels, positions = self._labels[target], result.positions[source]
        labels[:, _PROMPT_INDICES], labels[:, _POSITIONS] = index, positions
        labels[:, _TOKEN_IDS] = np.take([*(result.prompt_token_ids or ()), *result.token_ids], positions)
        return count

    def _allocate(self, like: Result) -> None:
        kinds = like.hidden, like.gradients
        row_bytes = sum(rows[0].nbytes for arrays in kinds for rows in arrays.values()) + self._labels.itemsize * 3
        num_rows = max(1, self._num_bytes // (row_bytes * self._batch_size)) * self._batch_size
        self._hidden, self._gradients = (
            {layer: np.empty((num_rows, rows.shape[1]), rows.dtype) for layer, rows in arrays.items()}
            for arrays in kinds
        )
        self._labels = np.empty((num_rows, 3), np.int64)

    def _shuffled(self, num_rows: int, start: Cursor, following: Cursor | None) -> Iterator[StateBatch]:
        # numpy never changes what this generator gives, so a saved place stays good.
        order = np.random.RandomState([*self._seed, start.num_prompts, start.num_rows]).permutation(num_rows)
        for first in range(start.num_batches * self._batch_size, num_rows, self._batch_size):
            stop = first + self._batch_size
            hidden, gradients = (
                {layer: as_tensor(rows[order[first:stop]]) for layer, rows in buffers.items()}
                for buffers in (self._hidden, self._gradients)
            )
            indices, positions, token_ids = torch.from_numpy(self._labels[order[first:stop]].T.copy())
            cursor = start._replace(num_batches=stop // self._batch_size)
            if following is not None and stop == num_rows:
                cursor = following
            yield StateBatch(hidden, indices, positions, token_ids, self._weights_id, self._worker, cursor, gradients)


def same_weights(so_far: str | None, weights_id: str | None) -> str | None:
    if so_far not in (None, weights_id):
        raise UnavailableError(
            f"this epoch's rows came from the weights {so_far}, and now from {weights_id}: "
            "serve those again, or call set_epoch to begin another"
        )
    return weights_id
