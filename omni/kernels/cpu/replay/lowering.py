"""torch's small operations on our kernels, so that a recording can repeat them without Python.

Unlike torch's own, these give a row the same bits in any batch. So a pass that isn't replayed is lowered too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from omni.kernels.callbacks import caller
from omni.kernels.cpu import elementwise, reductions
from omni.kernels.cpu.elementwise import Operand, can_map, map_into
from omni.kernels.cpu.norm import add_rms_norm
from omni.runtime.scopes import setting

aten = torch.ops.aten

_SMALL_MATRIX = 1 << 20  # weights, as a router has. torch multiplies a larger one much faster
_FEW_LARGEST = 32
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class Lowering(TorchDispatchMode):
    """Each operation runs on a kernel, or touches no data, or is called in Python."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and to guard against that torch would spend a second importing its compiler."""
        return False

    @contextmanager
    def entered(self) -> Iterator[None]:
        # Otherwise autograd would take operations such as `layer_norm` apart before they came here.
        with torch.inference_mode(), self, setting(caller, self.call):
            yield

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, label: str | None = None) -> Any:
        with _disable_current_modes(), setting(caller, None):
            return function(*args, **kwargs)

    def call_operation(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def note_allocated(self, tensor: Tensor) -> None:
        pass

    def note_view(self, base: Tensor, result: Any) -> None:
        pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (lower := _LOWERINGS.get(func)) is not None and _are_floats(args):
            with self:
                if (result := lower(*args, **kwargs)) is not NotImplemented:
                    return result
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.overloadpacket in _ALLOCATIONS:
            self.note_allocated(result := func(*args, **kwargs))
        elif _is_view(func):
            self.note_view(args[0], result := func(*args, **kwargs))
        else:
            result = self.call_operation(func, args, kwargs)
        return result


@cache
def _is_composite(func: Any) -> bool:
    return bool(func._can_decompose())


@cache
def _is_view(func: Any) -> bool:
    is_reshaping = torch.Tag.inplace_view in func.tags and func.overloadpacket is not aten.resize_
    return (func.is_view and func is not aten.lift_fresh.default) or is_reshaping or func is aten._unsafe_view.default


def _are_floats(args: Sequence[Any]) -> bool:
    for each in args:
        if isinstance(each, Tensor):
            is_plain = type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype is torch.float32
            if not is_plain or not can_map(each.shape):
                return False
        elif isinstance(each, list) and not _are_floats(each):
            return False
    return True


def _mapped(operation: int, left: Operand, right: Operand = 0.0, *, alpha: float = 1) -> Any:
    """The result is laid out as the first operand that has its shape, as torch's is."""
    tensors = [each for each in (left, right) if isinstance(each, Tensor)]
    shape = tensors[0].shape if len(tensors) == 1 else torch.broadcast_shapes(*(each.shape for each in tensors))
    if alpha != 1 or not can_map(shape):
        return NotImplemented
    like = next((each for each in tensors if each.shape == shape), None)
    return map_into(tensors[0].new_empty(shape) if like is None else torch.empty_like(like), operation, left, right)


def _in_place(operation: int, target: Tensor, right: Operand = 0.0, *, alpha: float = 1) -> Any:
    return map_into(target, operation, target, right) if alpha == 1 else NotImplemented


def _copy(target: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    return target if source is target else map_into(target, elementwise.COPY, source)


def _clone(source: Tensor, **options: Any) -> Any:
    target = torch.empty_like(source, memory_format=options.pop("memory_format", None) or torch.preserve_format)
    stays = options.get("dtype") in (None, torch.float32) and options.get("device") in (None, source.device)
    return _copy(target, source) if stays else NotImplemented


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if len({each.ndim for each in tensors}) > 1:  # torch passes over an empty vector
        return NotImplemented
    shape, sizes = list(tensors[0].shape), [each.shape[dim] for each in tensors]
    shape[dim] = sum(sizes)
    if not can_map(tuple(shape)):
        return NotImplemented
    out = tensors[0].new_empty(shape)
    for target, source in zip(out.split(sizes, dim), tensors, strict=True):
        _copy(target, source)
    return out


def _power(base: Tensor, exponent: float) -> Any:
    forms = {2: lambda: base * base, 3: lambda: base * base * base, 0.5: base.sqrt, -0.5: base.rsqrt}
    return forms[exponent]() if exponent in forms else NotImplemented


def _clamp(rows: Tensor, least: float | None = None, most: float | None = None) -> Tensor:
    raised = _mapped(elementwise.MAXIMUM, rows, -math.inf if least is None else least)
    return raised if most is None else map_into(raised, elementwise.MINIMUM, raised, most)


def _gelu(rows: Tensor, *, approximate: str = "none") -> Any:
    return _mapped(elementwise.GELU if approximate == "none" else elementwise.GELU_TANH, rows)


def _softplus(rows: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    return _mapped(elementwise.SOFTPLUS, rows) if beta == 1 and threshold >= 20 else NotImplemented


def _is_last(rows: Tensor, dim: int) -> bool:
    return rows.numel() > 0 and rows.ndim > 0 and dim in (-1, rows.ndim - 1)


def _sum(rows: Tensor, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dims is None or len(dims) != 1 or not _is_last(rows, dims[0]) or dtype not in (None, torch.float32):
        return NotImplemented
    sums = reductions.sums(rows.contiguous())
    return sums if keepdim else sums[..., 0]


def _mean(rows: Tensor, *args: Any, **kwargs: Any) -> Any:
    return sums if (sums := _sum(rows, *args, **kwargs)) is NotImplemented else sums.div_(rows.shape[-1])


def _topk(rows: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    fits = _is_last(rows, dim) and largest and 0 < count <= _FEW_LARGEST
    return reductions.largest(rows.contiguous(), count) if fits else NotImplemented


def _softmax(rows: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _is_last(rows, dim):
        return NotImplemented
    weights = (rows - rows.topk(1).values).exp().contiguous()
    return weights.div_(weights.sum(-1, keepdim=True))


def _rms_norm(rows: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if len(shape) != 1:
        return NotImplemented
    weight = rows.new_empty(shape).fill_(1) if weight is None else weight.contiguous()
    flat = rows.contiguous().view(-1, *shape)
    return add_rms_norm(flat, None, weight, torch.finfo().eps if eps is None else eps).view(rows.shape)


def _layer_norm(
    rows: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Any:
    if len(shape) != 1:
        return NotImplemented
    normed = _rms_norm(rows - rows.mean(-1, keepdim=True), shape, weight, eps)
    return normed if bias is None else normed.add_(bias)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or not 0 < weight.numel() <= _SMALL_MATRIX or not weight.is_contiguous():
        return NotImplemented
    out = reductions.products(rows.contiguous(), weight)
    return out if bias is None else out.add_(bias)


_BINARY = {"add": elementwise.ADD, "sub": elementwise.SUBTRACT, "mul": elementwise.MULTIPLY, "div": elementwise.DIVIDE}
_UNARY = {
    name: getattr(elementwise, name.upper()) for name in ("abs", "sqrt", "rsqrt", "exp", "sigmoid", "silu", "tanh")
}
_LOWERINGS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).Tensor: partial(_mapped, operation) for name, operation in _BINARY.items()},
    **{getattr(aten, f"{name}_").Tensor: partial(_in_place, operation) for name, operation in _BINARY.items()},
    **{getattr(aten, name).default: partial(_mapped, operation) for name, operation in _UNARY.items()},
    aten.neg.default: lambda rows: rows * -1.0,
    aten.relu.default: lambda rows: _clamp(rows, 0.0),
    aten.reciprocal.default: partial(_mapped, elementwise.DIVIDE, 1.0),
    aten.clamp.default: _clamp,
    aten.pow.Tensor_Scalar: _power,
    aten.gelu.default: _gelu,
    aten.softplus.default: _softplus,
    aten.copy_.default: _copy,
    aten.fill_.Scalar: _copy,
    aten.clone.default: _clone,
    aten._to_copy.default: _clone,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([each.unsqueeze(dim) for each in tensors], dim),
    aten.sum.dim_IntList: _sum,
    aten.mean.dim: _mean,
    aten.topk.default: _topk,
    aten._softmax.default: _softmax,
    aten.rms_norm.default: _rms_norm,
    aten.layer_norm.default: _layer_norm,
    aten.linear.default: _linear,
}
