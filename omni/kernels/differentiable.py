"""What autograd goes through in place of the serving kernels, which have no backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni.kernels.gathered import GatheredSpec
from omni.kernels.interface import Linear, Product, SequenceSpan

_COPIED_VALUES = 1 << 16


@contextmanager
def differentiating(note_kept: Callable[[Tensor], None] = lambda _: None) -> Iterator[None]:
    """Meanwhile autograd records. `note_kept` hears of the rows that it keeps for the way back.

    Before then, an adapter or another version of the weights may trade a weight in place. Adapters trade only small
    ones, which are copied, and the right version is always back in time. So only rows must stay unchanged.
    """

    def keep(tensor: Tensor) -> tuple[Tensor, int | None]:
        if not tensor.requires_grad:
            return tensor.clone() if tensor.numel() <= _COPIED_VALUES else tensor, None
        note_kept(tensor)
        return tensor.detach(), tensor._version

    def take_back(kept: tuple[Tensor, int | None]) -> Tensor:
        tensor, version = kept
        if version not in (None, tensor._version):
            raise RuntimeError("the model overwrites rows that its gradient needs")
        return tensor

    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, take_back):
        yield


class _Affine(torch.autograd.Function):
    """It keeps no rows, since no one asks for a weight's gradient."""

    @staticmethod
    def forward(context: Any, rows: Tensor, multiply: Linear, transposed: Linear) -> Tensor:
        context.transposed = transposed
        return multiply(rows)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(gradients), None, None


_affine: Callable[[Tensor, Linear, Linear], Tensor] = _Affine.apply


def multiply(product: Product, rows: Tensor) -> Tensor:
    """As `Product.unactivated`."""
    return _affine(rows, product.unactivated, product.transposed)


def multiply_groups(product: Product, rows: Tensor, starts: Tensor) -> Tensor:
    return _affine(rows, partial(product.grouped, starts=starts), partial(product.transposed, starts=starts))


def attention(
    heads: Sequence[Tensor], spans: Sequence[SequenceSpan], spec: GatheredSpec, runs: Sequence[slice] = ()
) -> Tensor:
    """From whole sequences' queries, keys and values, each `[rows, heads, width]`, to the same for the output.

    The rows of each of the `runs` see one another.
    """
    outputs, lengths = [], [span.num_rows for span in spans]
    for span, *own in zip(spans, *(each.split(lengths) for each in heads), strict=True):
        queries, keys, values = (each.transpose(0, 1)[None] for each in own)
        inside = [run for run in runs if span.offset <= run.start < span.rows.stop]
        if spec.softcap or spec.sinks is not None:
            output = _attend_by_scores(queries, keys, values, _visible(span, spec, inside, keys.device), spec)
        else:
            is_causal = not inside and spec.locality.first_visible(span.num_rows - 1) <= 0
            mask = None if is_causal else _visible(span, spec, inside, keys.device)
            options = {"is_causal": is_causal, "scale": spec.scale, "enable_gqa": spec.num_kv_heads < spec.num_heads}
            output = F.scaled_dot_product_attention(queries, keys, values, mask, **options)  # type: ignore[arg-type]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _visible(span: SequenceSpan, spec: GatheredSpec, runs: Sequence[slice], device: torch.device) -> Tensor:
    positions = torch.arange(span.num_rows, device=device)
    is_visible = positions <= positions[:, None]
    for run in runs:
        own = slice(run.start - span.offset, run.stop - span.offset)
        is_visible[own, own] = True
    return is_visible & (positions >= spec.locality.first_visible(positions[:, None]))


def _attend_by_scores(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, spec: GatheredSpec) -> Tensor:
    """Its memory grows with the square of the length."""
    keys, values = (each.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=1) for each in (keys, values))
    scores = (queries @ keys.mT).float() * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores.where(is_visible, -torch.inf)
    output = scores.softmax(dim=-1).to(values.dtype) @ values
    if spec.sinks is None:
        return output
    return output * torch.sigmoid(scores.logsumexp(dim=-1, keepdim=True) - spec.sinks.view(-1, 1, 1)).to(output.dtype)
