"""The start-up trial that finds from which layers a model can run again under autograd, and in how much memory."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from omni.kernels.differentiable import differentiating
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.interface import Decoder
from omni.models.transformers.mixers import TRIAL_ROWS
from omni.models.transformers.parity import Trials, check_close
from omni.program.executor import EarlyExit
from omni.program.sites import Reruns, layer_site

_PEAK = 2  # of what autograd keeps, since the gradients on the way back take as much again


class _Segment:
    """The `Visitor` that begins from one layer's rows, and stops at another's."""

    sites = edited = ()

    def __init__(self, first_layer: int, rows: Tensor, last_layer: int) -> None:
        self._first_site, self._last_site = layer_site(first_layer), layer_site(last_layer)
        self.input = self.output = rows.clone().requires_grad_()
        self.num_attentions = 0

    def context(self, *heads: Tensor) -> Sequence[Tensor]:
        self.num_attentions += 1
        return heads

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if site == self._last_site:
            self.output = rows
            raise EarlyExit
        return self.input.clone() if site == self._first_site else rows


def find_reruns(decoder: Decoder, trials: Trials, *, is_packed: bool) -> Reruns:
    """A block that takes more from an earlier one than the stream, such as its keys, runs together with that one.

    Raises whatever stopped it, if not even the whole model can run again.
    """
    lengths = TRIAL_ROWS, TRIAL_ROWS - 6
    token_ids, layers = trials.layers(decoder, lengths)
    trials.layers(decoder, (2, 3))  # so that no block passes on what that run left in the model
    spans = [SequenceSpan(0, lengths[0], 0), SequenceSpan(0, lengths[1], lengths[0])][: 1 + is_packed]
    num_rows = spans[-1].rows.stop
    batch = PagedBatch.uncached(spans, token_ids[:num_rows])
    cuts, row_bytes, pair_bytes, num_attentions = [decoder.num_layers + 1], 0, 0, 0
    for first_layer in reversed(range(decoder.num_layers + 1)):
        with contextlib.suppress(*[Exception] * (first_layer > 0)):  # a model's code can raise anything
            kept, num_calls = _try(decoder, batch, [rows[:num_rows] for rows in layers], first_layer, cuts[0])
            of_pairs = sum(size for shape, size in kept if shape.count(TRIAL_ROWS) > 1)
            row_bytes = max(row_bytes, (sum(size for _, size in kept) - of_pairs) // num_rows)
            pair_bytes = max(pair_bytes, of_pairs // TRIAL_ROWS**2)
            num_attentions = max(num_attentions, num_calls)
            cuts.insert(0, first_layer)
    return Reruns(cuts, _PEAK * row_bytes, _PEAK * pair_bytes, num_attentions, is_packed)


def _try(
    decoder: Decoder, batch: PagedBatch, layers: Sequence[Tensor], first_layer: int, last_layer: int
) -> tuple[list[tuple[torch.Size, int]], int]:
    """Gives the shape and the bytes of each tensor that autograd kept, and the number of attention calls."""
    assert batch.token_ids is not None
    segment, kept = _Segment(first_layer, layers[first_layer], last_layer), dict[int, tuple[torch.Size, int]]()

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.shape, tensor.untyped_storage().nbytes()

    with differentiating(note):
        with contextlib.suppress(EarlyExit):
            decoder.rerun(decoder.embed(batch.token_ids), batch, segment, first_layer, segment.context)
        expected = layers[last_layer]
        check_close("run again", f"layer {last_layer}", segment.output.detach(), expected, layers[-1].dtype)
        torch.autograd.grad(segment.output.float().sum(), segment.input)
    return list(kept.values()), segment.num_attentions
