"""A quantised weight as a tensor, so that transformers' loaders and modules take it for the floats that it codes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni.kernels.schemes import STRIP, Scheme

_LARGEST_GROUP = 256  # a larger one's factors are repeated, so that kernels meet few layouts
_ROUNDED_AT_ONCE = 1 << 18  # weights, so that they stay in the cache
_WIDENED_AT_ONCE = 1 << 21  # weights in torch's own product, since a whole LM head would take gigabytes

aten = torch.ops.aten


class Coded(NamedTuple):
    """Each tensor begins with the axes `[..., outputs]`."""

    scheme: Scheme
    words: Tensor
    factors: Tensor
    outer: Tensor | None = None
    order: Tensor | None = None  # the input that each code is for, if groups aren't of neighbours

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.words, self.factors, self.outer) if each is not None]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Coded":
        return Coded(self.scheme, tensors[0], tensors[1], None if self.outer is None else tensors[2], self.order)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Coded":
        return self.with_tensors(list(map(change, self.tensors)))

    def is_like(self, other: "Coded") -> bool:
        if self.order is None or other.order is None:
            return self.scheme == other.scheme and self.order is other.order
        return self.scheme == other.scheme and self.order.equal(other.order)

    def widen(self) -> Tensor:
        values = self.scheme.widen(self.scheme.unpack(self.words), self.factors, self.outer)
        return values if self.order is None else torch.empty_like(values).index_copy_(-1, self.order, values)


class QuantizedWeight(Tensor):
    """It stays coded while its outputs are only picked, joined or moved. Any other operation sees the floats."""

    coded: Coded
    is_transposed: bool  # its last two axes are inputs and outputs

    def __new__(cls, coded: Coded, dtype: torch.dtype = torch.float32, is_transposed: bool = False) -> Self:
        *leading, outputs, num_words = coded.words.shape
        inputs = num_words * 32 // coded.scheme.bits
        shape = (*leading, inputs, outputs) if is_transposed else (*leading, outputs, inputs)
        with torch.inference_mode(False):  # or it couldn't be a view of a parameter
            weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=coded.words.device)
        weight.coded, weight.is_transposed = coded, is_transposed
        return weight

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (kept := _kept_coded(func, *args, **kwargs or {})) is not None:
            return kept
        if func is aten.mm.default and isinstance(args[1], cls) and args[1].is_transposed:  # as a linear layer's
            return widened_product(args[0], args[1].t())
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise TypeError(f"{func} would change a quantised weight in place")
        args, kwargs = tree_map_only(cls, widened, (args, kwargs or {}))
        return func(*args, **kwargs)

    def axis_of_outputs(self, dim: int) -> int | None:
        """The axis of the coded tensors that is this one's `dim`. None for the inputs'."""
        axis = dim % self.ndim
        if axis == self.ndim - 1 - self.is_transposed:
            return None
        return min(axis, self.ndim - 2)

    def like(self, coded: Coded) -> "QuantizedWeight":
        return QuantizedWeight(coded, self.dtype, self.is_transposed)


def widened(weight: Tensor) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        return weight
    values = weight.coded.widen().to(weight.dtype)
    return values.mT.contiguous() if weight.is_transposed else values


def widened_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for a weight that is coded, or of a narrower dtype."""
    pieces = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
    return torch.cat([rows @ widened(piece).to(rows.dtype).t() for piece in pieces], dim=1)


def widened_transposed(gradients: Tensor, weight: Tensor) -> Tensor:
    """`gradients @ weight`, for a weight that may be coded."""
    if not isinstance(weight, QuantizedWeight):
        return gradients @ weight
    size, total = max(1, _WIDENED_AT_ONCE // weight.shape[1]), torch.zeros((), device=gradients.device)
    for own, piece in zip(gradients.split(size, dim=1), weight.split(size), strict=True):
        total = total + (own @ widened(piece)).float()
    return total.to(gradients.dtype)


def coded_of(weight: Tensor) -> Coded | None:
    """For a product with `weight.T`."""
    return weight.coded if isinstance(weight, QuantizedWeight) and not weight.is_transposed else None


def stored_bytes(weight: Tensor) -> int:
    return sum(each.nbytes for each in (weight.coded.tensors if isinstance(weight, QuantizedWeight) else [weight]))


def _kept_coded(func: Any, first: Any = None, *args: Any, **kwargs: Any) -> Any:
    if func in (aten.cat.default, aten.stack.default):
        return _joined(func, first, *args, **kwargs)
    if not isinstance(first, QuantizedWeight):
        return None
    coded, last_two = first.coded, {first.ndim - 2, first.ndim - 1}
    if func in (aten.alias.default, aten.detach.default, aten.clone.default):
        return first.like(coded)
    if func is aten._to_copy.default and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
        device = kwargs.get("device") or first.device
        order = None if coded.order is None else coded.order.to(device)
        moved = coded.map(lambda each: each.to(device))._replace(order=order)
        return QuantizedWeight(moved, dtype, first.is_transposed)
    if func is aten.t.default or (func is aten.transpose.int and {dim % first.ndim for dim in args} == last_two):
        return QuantizedWeight(coded, first.dtype, not first.is_transposed)
    if func is aten.embedding.default and not first.is_transposed:
        return coded.map(lambda each: each[args[0].long()]).widen().to(first.dtype)
    if func is aten.select.int and args[0] % first.ndim not in last_two:
        return first.like(coded.map(lambda each: each.select(args[0] % first.ndim, args[1])))
    if func in (aten.slice.Tensor, aten.index_select.default) and (axis := first.axis_of_outputs(args[0])) is not None:
        return first.like(coded.map(lambda each: func(each, axis, *args[1:])))
    if func in (aten.split.Tensor, aten.split_with_sizes.default):
        size, dim = (*args, 0)[:2]
        if (axis := first.axis_of_outputs(dim)) is not None:
            pieces = zip(*(each.split(size, axis) for each in coded.tensors), strict=True)
            return [first.like(coded.with_tensors(each)) for each in pieces]
    # In inference mode, operations such as `to` and `chunk` come whole, instead of as the ones above.
    result = func.decompose(first, *args, **kwargs)
    return None if result is NotImplemented else result


def _joined(func: Any, weights: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    first: Any = weights[0]
    if not all(isinstance(each, QuantizedWeight) and are_alike(first, each) for each in weights):
        return None
    if (axis := first.axis_of_outputs(dim) if func is aten.cat.default else None if dim else 0) is None:
        return None
    columns = zip(*(each.coded.tensors for each in weights), strict=True)  # type: ignore[attr-defined]
    joined: Tensor = first.like(first.coded.with_tensors([func(list(each), axis) for each in columns]))
    return joined


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether the two can be joined without widening one."""
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.is_transposed == second.is_transposed and first.coded.is_like(second.coded)
    return not isinstance(first, QuantizedWeight) and not isinstance(second, QuantizedWeight)


def joined_where_alike(weights: Sequence[Tensor]) -> list[Tensor]:
    """Neighbours' outputs side by side, as far as that widens none."""
    runs = [[weights[0]]]
    for weight in weights[1:]:
        if are_alike(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [torch.cat(run) if len(run) > 1 else run[0] for run in runs]


def split_as(joined: Sequence[Tensor], widths: Sequence[int]) -> list[Tensor]:
    """Undoes `joined_where_alike`."""
    if len(joined) == len(widths):
        return list(joined)
    weights, rest = [], list(joined)
    for width in widths:
        weights.append(rest[0][:width])
        rest[:1] = [rest[0][width:]] if len(rest[0]) > width else []
    return weights


def from_codes(
    scheme: Scheme, codes: Tensor, factors: Tensor, outer: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    """`codes` are uint8, one for each weight. The last group may be short. Odd shapes give plain floats."""
    inputs = codes.shape[-1]

    def regrouped(values: Tensor, size: int) -> tuple[Tensor, int]:
        if values.shape[:-1] != (*codes.shape[:-1], -(-inputs // size)):
            raise ValueError(
                f"{list(values.shape[:-1])} scales don't fit {list(codes.shape)} weights in groups of {size}"
            )
        smaller = math.gcd(size, inputs, _LARGEST_GROUP)
        return values.repeat_interleave(size // smaller, dim=-2)[..., : inputs // smaller, :].contiguous(), smaller

    factors, group_size = regrouped(factors.to(scheme.factor_dtype), scheme.group_size)
    outer, outer_size = (None, None) if outer is None else regrouped(outer.float(), scheme.outer_size or inputs)
    scheme = replace(scheme, group_size=group_size, outer_size=outer_size)
    if inputs % STRIP or group_size < STRIP // 2:
        values = scheme.widen(codes.contiguous(), factors, outer)
        return values if order is None else values[..., order.argsort()]
    return QuantizedWeight(Coded(scheme, scheme.pack(codes), factors, outer, order))


def quantize(weight: Tensor, bits: int) -> Tensor:
    """Round `[..., outputs, inputs]` in groups of 32, each with a float16 scale. Other widths stay as they are."""
    if weight.shape[-1] % STRIP:
        return weight
    parts = weight.detach().reshape(-1, STRIP).split(_ROUNDED_AT_ONCE // STRIP)
    codes, scales = (torch.cat(each) for each in zip(*(_round(part.float(), bits) for part in parts), strict=True))
    factors = scales.view(*weight.shape[:-1], -1, 1)
    return from_codes(Scheme(bits, STRIP, torch.float16), codes.view(weight.shape), factors).to(weight.dtype)


def _round(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The largest weight takes the lowest level, which has no positive twin. At 4 bits, nearby scales are tried too."""
    center, (least, most) = 1 << (bits - 1), groups.aminmax(dim=1, keepdim=True)
    extreme = torch.where(most > -least, most, least)

    def levels_at(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-center, center - 1)

    best, best_gain = extreme / -center, torch.zeros_like(extreme)
    for stretch in (-1, -0.5, 0, 0.5) if bits < 8 else ():
        levels = levels_at(extreme / -(center + stretch))
        overlap = (levels * groups).sum(dim=1, keepdim=True)
        fitted = overlap / levels.square_().sum(dim=1, keepdim=True)  # by least squares
        best, best_gain = fitted.where(fitted * overlap > best_gain, best), best_gain.fmax(fitted * overlap)
    scales = best.half()
    return levels_at(scales.float()).add_(center).to(torch.uint8), scales
