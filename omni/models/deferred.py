"""A stored matrix as a tensor of the model's dtype, so that transformers can load and run a model that is never in
memory at that dtype, nor at all before it is quantised."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from omni.kernels.quantized import QuantizedWeight, widened_product

aten = torch.ops.aten

# What transformers' loader does to rename, join and cut a checkpoint's tensors. None of it changes a value.
_REARRANGEMENTS = {aten.t, aten.transpose, aten.permute, aten.slice, aten.select, aten.cat, aten.stack, aten.clone}
_RESHAPES = {aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze}
_SPLITS = {aten.split, aten.split_with_sizes, aten.unbind}


class _Reader:
    """Shared by the aliases of a weight, so that all see a change in place."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read


class DeferredWeight(Tensor):
    """It is read each time that its values are needed, and they may be of a narrower dtype than it says."""

    reader: _Reader

    def __new__(
        cls, read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        with torch.inference_mode(False):  # or it couldn't be a view of a parameter
            weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.reader = _Reader(read)
        return weight

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        are_all_deferred = all(isinstance(each, cls) for each in tree_leaves(args) if isinstance(each, Tensor))
        if are_all_deferred and (kept := _kept_deferred(func, args, kwargs)) is not None:
            return kept
        if func is aten.mm.default and isinstance(args[1], cls):
            return widened_product(resolved(first), stored(args[1]).t())
        if func is aten.embedding.default and isinstance(first, cls):
            return func(stored(first), *args[1:], **kwargs).to(first.dtype)
        # In inference mode, operations such as `to` and `linear` come whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        result = func(*tree_map_only(cls, resolved, args), **tree_map_only(cls, resolved, kwargs))
        if not (func._schema.is_mutable and isinstance(first, cls)):
            return result
        if first._base is not None:
            raise TypeError(f"{func} would change a part of a weight that isn't in memory")
        first.reader.read = lambda: result
        return first


def stored(weight: Tensor) -> Tensor:
    """Its values, in whichever dtype holds them."""
    return weight.reader.read() if isinstance(weight, DeferredWeight) else weight


def held(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Its values in memory as a tensor of that dtype, in no more bytes than they are stored in."""
    values = stored(weight)
    if isinstance(values, QuantizedWeight) or values.itemsize >= dtype.itemsize:
        return values.to(dtype)
    return DeferredWeight(lambda: values, values.shape, dtype, values.device)


def resolved(weight: Tensor) -> Tensor:
    """As an ordinary tensor of its dtype, unless it is quantised."""
    return stored(weight).to(weight.dtype)


@lru_cache(2)
def read_lately(read: Callable[[], Tensor]) -> Tensor:
    """A block picks each of its experts from the same two stacks."""
    return read()


def _without_values(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


def _kept_deferred(func: Any, args: Any, kwargs: Any) -> Any:
    kind, first = func.overloadpacket, tree_leaves(args)[0]

    def deferred(read: Callable[[], Tensor], like: Tensor, device: torch.device = first.device) -> DeferredWeight:
        return DeferredWeight(read, like.shape, like.dtype, device)

    def run() -> Any:
        return func(*tree_map_only(DeferredWeight, stored, args), **kwargs)

    if kind in (aten.alias, aten.detach):
        (alias := deferred(first.reader.read, first)).reader = first.reader
        return alias
    if kind is aten._to_copy and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
        device = kwargs.get("device") or first.device
        return DeferredWeight(lambda: stored(held(stored(first).to(device), dtype)), first.shape, dtype, device)
    if kind not in _REARRANGEMENTS | _RESHAPES | _SPLITS or func is aten.view.dtype:
        return None
    shaped = func(*tree_map_only(DeferredWeight, _without_values, args), **kwargs)
    if kind is aten.select:
        return deferred(lambda: func(read_lately(first.reader.read), *args[1:]), shaped)
    if kind in _SPLITS:
        return [deferred(lambda index=index: run()[index], each) for index, each in enumerate(shaped)]  # type: ignore[misc]
    return deferred(run if kind in _REARRANGEMENTS else lambda: stored(first).reshape(shaped.shape), shaped)
