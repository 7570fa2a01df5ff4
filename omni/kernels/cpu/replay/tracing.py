"""One run of a forward pass, as the calls that it made, with its sizes and addresses set apart as numbers."""

from bisect import bisect_right, insort
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from omni.kernels.callbacks import UnrecordableError, caller
from omni.kernels.cpu.replay.lowering import Lowering
from omni.kernels.cpu.team import Kernel, tracer
from omni.runtime.scopes import setting

aten = torch.ops.aten


class Number(NamedTuple):
    place: int  # among the trace's numbers


class View(NamedTuple):
    """A tensor in one of the pass's buffers. Its offset, shape and strides are numbers, from `place` on."""

    buffer: int
    dtype: torch.dtype
    ndim: int
    place: int


class KernelCall(NamedTuple):
    """The words of its job are numbers, from `place` on, and then its work is."""

    kernel: Kernel
    place: int
    buffers: dict[int, int]  # by the field that points into it, and whose number is only the offset


class PythonCall(NamedTuple):
    function: Callable[..., Any]
    label: str | None
    spec: TreeSpec  # of its positional and keyword arguments
    leaves: list[Any]  # each a `Number`, a `View`, or what is always the same
    results: list[View | None]  # where each leaf of its result goes

    @property
    def buffers(self) -> dict[int, int]:
        views = (each for each in (*self.leaves, *self.results) if isinstance(each, View))
        return {each.place: each.buffer for each in views}


class Trace(Lowering):
    """A buffer is memory that the pass allocated. All other memory must outlast it, as weights and pages do.

    No kernel runs, so the values that Python's calls get mean nothing.
    """

    def __init__(self, run: Callable[[], object]) -> None:
        super().__init__()
        self.calls: list[KernelCall | PythonCall] = []
        self.outline: list[object] = []  # all that mustn't change with the number of rows
        self.numbers: list[int] = []
        self.buffer_sizes: list[int] = []  # in bytes
        self._tensors: list[Tensor] = []  # so that no address is used twice
        self._starts: list[tuple[int, int]] = []  # each buffer's address and index, in order
        with _NoReads(), self.entered(), setting(tracer, self._note_kernel):
            run()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, label: str | None = None) -> Any:
        return super().call(self._call_and_note, (function, args, kwargs, label), {})

    def call_operation(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_indexing = func is aten.index.Tensor and all(each is None or each.dtype != torch.bool for each in args[1])
        if not is_indexing and {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
            raise UnrecordableError(f"what it does depends on the values that it gives {func}")
        if func is aten.lift_fresh.default:  # a literal, which the pass may go on to change
            self.outline.append(args[0].tolist())
            return self.call(args[0].clone, (), {})
        return self.call(func, args, kwargs)

    def note_allocated(self, tensor: Tensor) -> None:
        if not tensor.is_floating_point():
            tensor.zero_()  # in case it is used as indices
        self._note_buffer(tensor)

    def _note_buffer(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes():
            insort(self._starts, (storage.data_ptr(), len(self._tensors)))
            self._tensors.append(tensor)
            self.buffer_sizes.append(storage.nbytes())

    def note_view(self, base: Tensor, result: Any) -> None:
        # With more rows than any trace had, such a view could run past its tensor.
        if _has_memory(base) and self._find(base.data_ptr()) is None:
            self.outline.append([each.shape for each in tree_flatten(result)[0]])

    def _note_kernel(self, kernel: Kernel, words: list[int], work: int) -> None:
        buffers = {}
        for field in kernel.pointer_fields:
            if found := self._find(words[field]):
                buffers[field], words[field] = found
        self.calls.append(KernelCall(kernel, len(self.numbers), buffers))
        self.outline.append(self.calls[-1])
        self.numbers += *words, work

    def _call_and_note(self, function: Callable[..., Any], args: Any, kwargs: Any, label: str | None) -> Any:
        given, spec = tree_flatten((args, kwargs))
        leaves = list(map(self._described, given))
        with setting(tracer, None):
            results, result_spec = tree_flatten(function(*args, **kwargs))
        views: list[View | None] = [None] * len(results)
        for index, result in enumerate(results):
            if isinstance(result, int | float):
                raise UnrecordableError(f"what it does depends on the values that it gives {function}")
            if isinstance(result, Tensor) and not any(result is each for each in given):
                self._note_buffer(own := result.clone())
                results[index], views[index] = own, self._described(own) if own.numel() else None
        self.calls.append(PythonCall(function, label, spec, leaves, views))
        self.outline.append((label, spec, list(map(_comparable, leaves)), views))
        return tree_unflatten(results, result_spec)

    def _described(self, leaf: Any) -> Any:
        place = len(self.numbers)
        if type(leaf) is int:
            self.numbers.append(leaf)
            return Number(place)
        if isinstance(leaf, Tensor) and _has_memory(leaf) and (found := self._find(leaf.data_ptr())):
            self.numbers += found[1] // leaf.itemsize, *leaf.shape, *leaf.stride()
            return View(found[0], leaf.dtype, leaf.ndim, place)
        return leaf

    def _find(self, address: int) -> tuple[int, int] | None:
        """The buffer that it lies in, and how far into that."""
        if place := bisect_right(self._starts, (address, len(self._starts))):
            start, buffer = self._starts[place - 1]
            if address < start + self.buffer_sizes[buffer]:
                return buffer, address - start
        return None


class _NoReads(TorchFunctionMode):
    """These read a tensor without any operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and caller.get() is not None:
            raise UnrecordableError(f"what it does depends on the values that it gives {func.__name__}")
        return func(*args, **kwargs or {})


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.numel() > 0


def _comparable(leaf: Any) -> object:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.shape, leaf.dtype, _has_memory(leaf) and (leaf.data_ptr(), leaf.stride())
