"""The CPU's counterpart of a CUDA graph, which serves any number of rows.

In a forward pass on packed rows, each size, stride and offset is a constant plus a multiple of the number of rows. So
two traces give those numbers for any batch, and a third shows whether the pass really is of that kind.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_unflatten

from omni.kernels.callbacks import UnrecordableError
from omni.kernels.cpu.chain import Chain
from omni.kernels.cpu.memory import CACHE_LINE, Arena
from omni.kernels.cpu.replay.tracing import KernelCall, Number, PythonCall, Trace, View

_TRACED_ROWS = 2, 5, 11
_SIZES_KEPT = 64


class _Line(NamedTuple):
    """Numbers that grow evenly with the number of rows."""

    start: np.ndarray
    slope: np.ndarray

    @classmethod
    def through(cls, traced: Sequence[Sequence[int]]) -> "_Line":
        (first, second, third), (few, more, most) = np.array(traced, np.int64), _TRACED_ROWS
        slope = (second - first) // (more - few)
        line = cls(first - slope * few, slope)
        if (line.at(more) != second).any() or (line.at(most) != third).any():
            raise UnrecordableError("its sizes are not in proportion to the number of rows")
        return line

    def at(self, num_rows: int) -> np.ndarray:
        return self.start + self.slope * num_rows


class _Pause(NamedTuple):
    num_kernels: int  # that run before it
    label: str | None
    call: Callable[[], object]


class Recording:
    def __init__(
        self, prepare: Callable[[int], AbstractContextManager[object]], run: Callable[[], object], max_rows: int
    ) -> None:
        """As `HostKernels.record`."""
        traces = []
        for num_rows in _TRACED_ROWS:
            with prepare(num_rows):
                traces.append(Trace(run))
        first, *others = traces
        if any(each.outline != first.outline or len(each.buffer_sizes) != len(first.buffer_sizes) for each in others):
            raise UnrecordableError("what it does depends on the number of rows")
        self._calls, self._max_rows = first.calls, max_rows
        self._numbers = _Line.through([each.numbers for each in traces])
        self._slots, self._slot_sizes = _share_buffers(
            first.calls, _Line.through([each.buffer_sizes for each in traces])
        )
        if (self._slot_sizes.at(1) < 0).any() or (self._slot_sizes.slope < 0).any():
            raise UnrecordableError("its sizes are not in proportion to the number of rows")
        self._memory = Arena(slab_bytes=0).empty((int(self._slot_bounds(max_rows)[-1]),), torch.uint8)

        kernel_calls = [each for each in first.calls if isinstance(each, KernelCall)]
        self._kernels = [each.kernel for each in kernel_calls]
        places, widths = np.array([(each.place, each.kernel.num_fields) for each in kernel_calls]).T
        self._job_places = places[:, None] + np.minimum(np.arange(widths.max()), widths[:, None])
        self._work_places = places + widths
        pointers = [(each.place + field, buffer) for each in kernel_calls for field, buffer in each.buffers.items()]
        self._pointer_places, self._pointer_buffers = np.array(pointers).T
        self._by_size: LRUCache[int, tuple[Chain, list[_Pause]]] = LRUCache(_SIZES_KEPT)

    def __call__(self, num_rows: int, labels: Container[str] = ()) -> None:
        """The tensors that its calls in Python are given last until the next replay."""
        if (bound := self._by_size.get(num_rows)) is None:
            bound = self._by_size[num_rows] = self._bind(num_rows)
        (chain, pauses), done = bound, 0
        chain.rewind()
        for num_kernels, label, call in pauses:
            if label is None or label in labels:
                chain.run(done, done := num_kernels)
                call()
        chain.run(done, len(self._kernels))

    def _slot_bounds(self, num_rows: int) -> np.ndarray:
        """A spare line each keeps buffers of like sizes out of one another's sets of the cache."""
        return np.append(0, (self._slot_sizes.at(num_rows) // CACHE_LINE + 2).cumsum() * CACHE_LINE)

    def _bind(self, num_rows: int) -> tuple[Chain, list[_Pause]]:
        if not 0 < num_rows <= self._max_rows:
            raise ValueError(f"a recording for up to {self._max_rows} rows can't run {num_rows}")
        numbers, starts = self._numbers.at(num_rows), self._slot_bounds(num_rows)[self._slots]
        numbers[self._pointer_places] += self._memory.data_ptr() + starts[self._pointer_buffers]

        def bound(leaf: Any) -> Any:
            if isinstance(leaf, View):
                offset, *sizes = numbers[leaf.place : leaf.place + 1 + 2 * leaf.ndim].tolist()
                offset += starts.item(leaf.buffer) // leaf.dtype.itemsize
                return self._memory.view(leaf.dtype).as_strided(sizes[: leaf.ndim], sizes[leaf.ndim :], offset)
            return numbers.item(leaf.place) if isinstance(leaf, Number) else leaf

        pauses: list[_Pause] = []
        for index, call in enumerate(self._calls):
            if isinstance(call, PythonCall):
                args, kwargs = tree_unflatten(list(map(bound, call.leaves)), call.spec)
                run: Callable[[], object] = partial(call.function, *args, **kwargs)
                if any(call.results):
                    run = partial(_call_and_keep, run, list(map(bound, call.results)))
                pauses.append(_Pause(index - len(pauses), call.label, run))
        return Chain(self._kernels, numbers[self._job_places], numbers[self._work_places]), pauses


def _call_and_keep(call: Callable[[], Any], targets: Sequence[Tensor | None]) -> None:
    results = call()
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else tree_leaves(results), strict=True):
        if target is not None:
            target.copy_(result)


def _share_buffers(calls: Sequence[KernelCall | PythonCall], sizes: _Line) -> tuple[np.ndarray, _Line]:
    """Each buffer's slot, and the slots' sizes. Buffers of one size take turns in a slot, so it stays in the cache."""
    used = [set(call.buffers.values()) for call in calls]
    last_uses = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    kinds = list(zip(sizes.start.tolist(), sizes.slope.tolist(), strict=True))
    slots: dict[int, int] = {}
    first_holders: list[int] = []
    free: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in sorted(each for each in buffers if each not in slots):
            if not free[kinds[buffer]]:
                free[kinds[buffer]].append(len(first_holders))
                first_holders.append(buffer)
            slots[buffer] = free[kinds[buffer]].pop()
        for buffer in buffers:
            if last_uses[buffer] == index:
                free[kinds[buffer]].append(slots[buffer])
    by_buffer = np.array([slots.get(buffer, 0) for buffer in range(len(kinds))])
    return by_buffer, _Line(sizes.start[first_holders], sizes.slope[first_holders])
