"""A step's input rows: the tokens' embeddings, with given rows or encoded media in place of some."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.adapters import AdaptedRows
from omni.models.interface import Decoder, with_media
from omni.program.computation import InputRows
from omni.program.sites import layer_site

Given = Sequence[tuple[Sequence[InputRows], SequenceSpan]]


def embed(
    model: Decoder,
    given: Given,
    batch: PagedBatch,
    upload: Callable[[np.ndarray], Tensor],
    adapted: AdaptedRows | None = None,
) -> tuple[Tensor, PagedBatch]:
    """The input rows, and the batch with whatever else the media asks of the model."""
    assert batch.token_ids is not None
    inputs, additions = model.embed(batch.token_ids), defaultdict(list)
    if adapted is not None:
        inputs = adapted.embedded(batch.token_ids, inputs)
    for rows, content in _given_rows(given):
        index, layers = upload(rows), upload(content)
        inputs.index_copy_(0, index, layers[0].to(inputs.dtype))
        for layer in range(1, len(layers)):
            additions[layer_site(layer)].append((index, layers[layer].to(inputs.dtype)))
    shifts, runs = _shifts(given, len(inputs)), list(_runs(given))
    cross = {span.offset: each for input_rows, span in given for each in input_rows[:1] if each.cross}
    if shifts is None and not (additions or runs or cross):
        return inputs, batch
    coordinates = None if shifts is None else upload(shifts) + batch.positions
    media = with_media(batch, coordinates=coordinates, additions=dict(additions), bidirectional=runs, cross=cross)
    return inputs, media


def can_replay(given: Given, rope_axes: int) -> bool:
    """Whether the media asks no more of this step than a recorded one takes: input rows, and coordinates."""
    pieces = [each for input_rows, _ in given for each in input_rows]
    return not pieces or not (
        any(each.cross or (each.shifts is not None and len(each.shifts) != rope_axes) for each in pieces)
        or any(len(content) > 1 for _, content in _given_rows(given))
        or any(_runs(given))
    )


def _given_rows(given: Given) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of the batch, and their part of an `InputRows`' content."""
    for input_rows, span in given:
        first = bisect_left(input_rows, span.first_position, key=lambda each: each.positions[-1])
        for each in input_rows[first:]:
            if each.positions[0] >= span.end_position:
                break
            if each.cross:  # its rows are its tokens' own embeddings, which an update may since have changed
                continue
            part = slice(*(bisect_left(each.positions, edge) for edge in (span.first_position, span.end_position)))
            yield np.array(each.positions[part], np.int64) + (span.offset - span.first_position), each.content[:, part]


def _shifts(given: Given, num_rows: int) -> np.ndarray | None:
    """`[axes, rows]`: each row's coordinates less its position."""
    total = None
    for input_rows, span in given:
        for each in input_rows:
            if each.shifts is not None and each.positions[0] < span.end_position:
                total = np.zeros((len(each.shifts), num_rows), np.float32) if total is None else total
                first = max(span.first_position, each.positions[0])
                columns = np.minimum(np.arange(first, span.end_position) - each.positions[0], each.shifts.shape[1] - 1)
                total[:, span.offset + first - span.first_position : span.rows.stop] += each.shifts[:, columns]
    return total


def _runs(given: Given) -> Iterator[slice]:
    """The rows of the batch that see one another. A span never ends among such positions."""
    for input_rows, span in given:
        for run in (run for each in input_rows for run in each.bidirectional):
            if span.first_position < run.stop <= span.end_position:
                start = span.offset + max(0, run.start - span.first_position)
                yield slice(start, span.offset + run.stop - span.first_position)
