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

# Gets a batch's keys and its values. If it is a later part of one sequence, this puts the earlier ones first.
Context = Callable[[Tensor, Tensor], Sequence[Tensor]]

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


class _RmsNorm(torch.autograd.Function):
    """Autograd's own way back takes twice as many passes over the rows, as it does for `_SiluMul`."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
        scales = (norms.square() / len(weight) + eps).rsqrt()
        context.save_for_backward(rows, weight, scales)
        return (rows * scales).mul_(weight).to(rows.dtype)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        rows, weight, scales = context.saved_tensors
        weighted = gradients.float() * weight
        along = (weighted * rows).mean(dim=-1, keepdim=True) * scales.square()
        return weighted.addcmul_(rows, along, value=-1).mul_(scales).to(rows.dtype), None, None


class _SiluMul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_up: Tensor) -> Tensor:
        context.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> Tensor:
        (gate_up,) = context.saved_tensors
        gate, up = gate_up.chunk(2, dim=1)
        of_gate, of_up = (both := torch.empty_like(gate_up)).chunk(2, dim=1)
        torch.ops.aten.silu_backward(torch.mul(gradients, up, out=of_gate), gate, grad_input=of_gate)
        torch.ops.aten.silu(gate, out=of_up).mul_(gradients)
        return both


affine: Callable[[Tensor, Linear, Linear], Tensor] = _Affine.apply
rms_norm: Callable[[Tensor, Tensor, float], Tensor] = _RmsNorm.apply
silu_mul: Linear = _SiluMul.apply


def multiply(product: Product, rows: Tensor) -> Tensor:
    """As `Product.unactivated`."""
    return affine(rows, product.unactivated, product.transposed)


def multiply_groups(product: Product, rows: Tensor, starts: Tensor) -> Tensor:
    return affine(rows, partial(product.grouped, starts=starts), partial(product.transposed, starts=starts))


def no_context(*heads: Tensor) -> Sequence[Tensor]:
    """The `Context` of whole sequences."""
    return heads


def attention(
    heads: Sequence[Tensor],
    spans: Sequence[SequenceSpan],
    spec: GatheredSpec,
    context: Context,
    runs: Sequence[slice] = (),
) -> Tensor:
    """From queries, keys and values, each `[rows, heads, width]`, to the same for the output.

    The rows of each of the `runs` see one another.
    """
    outputs, ends = [], [span.end_position for span in spans]
    seen = (each.split(ends) for each in context(*heads[1:]))
    for span, *own in zip(spans, heads[0].split([span.num_rows for span in spans]), *seen, strict=True):
        queries, keys, values = (each.transpose(0, 1)[None] for each in own)
        inside = [run for run in runs if span.offset <= run.start < span.rows.stop]
        if spec.softcap or spec.sinks is not None:
            output = _attend_by_scores(queries, keys, values, _visible(span, spec, inside, keys.device), spec)
        else:
            is_causal = not (inside or span.first_position) and spec.locality.first_visible(span.num_rows - 1) <= 0
            mask = None if is_causal else _visible(span, spec, inside, keys.device)
            options = {"is_causal": is_causal, "scale": spec.scale, "enable_gqa": spec.num_kv_heads < spec.num_heads}
            output = F.scaled_dot_product_attention(queries, keys, values, mask, **options)  # type: ignore[arg-type]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _visible(span: SequenceSpan, spec: GatheredSpec, runs: Sequence[slice], device: torch.device) -> Tensor:
    keys = torch.arange(span.end_position, device=device)
    queries = keys[span.first_position :, None]
    is_visible = keys <= queries
    for run in runs:
        first, stop = run.start - span.offset, run.stop - span.offset
        is_visible[first:stop, : span.first_position + stop] = True
    return is_visible & (keys >= spec.locality.first_visible(queries))


def _attend_by_scores(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, spec: GatheredSpec) -> Tensor:
    """It holds a score for each query, key and head."""
    keys, values = (each.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=1) for each in (keys, values))
    scores = (queries @ keys.mT).float() * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores.where(is_visible, -torch.inf)
    output = scores.softmax(dim=-1).to(values.dtype) @ values
    if spec.sinks is None:
        return output
    return output * torch.sigmoid(scores.logsumexp(dim=-1, keepdim=True) - spec.sinks.view(-1, 1, 1)).to(output.dtype)
