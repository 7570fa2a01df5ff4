"""Modules that mix positions through a recurrent or convolution state. Each runs with its requests' own states."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import Cache

from omni.kernels.callbacks import in_python
from omni.kernels.interface import PagedBatch
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveWeights
from omni.models.transformers.packed_scans import PackedScans
from omni.runtime.scopes import replacing

TRIAL_ROWS = 23  # a length that no other axis is likely to have, so that it shows which axis is the positions'
_GROUP_BYTES = 32 << 20  # of one state, over a group. A module's temporaries take several times as much

Axes = tuple[int, int]  # of a tensor: the batch's, and the positions'


class _State(NamedTuple):
    """Where a layer of transformers' cache keeps one tensor."""

    holder: dict[int, Tensor]
    key: int
    is_convolution: bool


class _Mixer(NamedTuple):
    states: range  # its own, among all the model's
    input_axes: list[Axes | None]  # for each leaf of its arguments
    output_axes: list[Axes | None]


class _Group(NamedTuple):
    """Spans of one length, which run as one batch."""

    listed_rows: list[int]
    rows: Tensor
    length: int
    indices: Tensor | slice  # of their states. A slice is a view, which saves two copies


class Mixers:
    """The `RecurrentStates` of a batched model: a tensor for each of its states, with a row for each index."""

    def __init__(self, live: LiveWeights) -> None:
        self.bytes_per_request = self.bytes_per_token = 0
        self._live = live
        self._states: list[_State] = []
        self._pools: list[Tensor] = []
        self._calls: dict[nn.Module, _Mixer] = {}
        self._groups: list[_Group] = []
        self._scans = PackedScans(live)
        self._packed: list[int] = []  # the states that those kernels update
        self._has_groups = False
        self._own_forwards: dict[nn.Module, Callable[..., Any]] = {}  # of the modules that were given another

    @contextlib.contextmanager
    def trial(self, body: nn.Module, cache: Cache) -> Iterator[None]:
        """Around a run of `TRIAL_ROWS` rows on an empty cache. A state belongs to the module that makes it."""
        holders = [
            (getattr(layer, name, {}), name) for layer in cache.layers for name in ("conv_states", "recurrent_states")
        ]
        unmade = [_State(holder, key, name == "conv_states") for holder, name in holders for key in holder]
        running: list[list[_State]] = [[]]  # what each module has made so far, from the outermost

        def note_made() -> None:
            running[-1] += [state for state in unmade if state.holder[state.key] is not None]
            unmade[:] = [state for state in unmade if state.holder[state.key] is None]

        def enter(*_: Any) -> None:
            note_made()
            running.append([])

        def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            note_made()
            if made := running.pop():
                if module is body or module in self._calls:
                    raise UnsupportedError("one of its recurrent states belongs to no single module")
                axes = (list(map(_axes_of, tree_flatten(each)[0])) for each in ((args, kwargs), output))
                self._calls[module] = _Mixer(range(len(self._states), len(self._states) + len(made)), *axes)
                self._states += made
                self._pools += [state.holder[state.key] for state in made]
                self.bytes_per_request = sum(pool[0].nbytes for pool in self._pools)

        with contextlib.ExitStack() as hooks:
            for module in body.modules():
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
            yield

    def install(self, patches: contextlib.ExitStack, model: nn.Module, *, packs: bool) -> None:
        """If it `packs`, a module whose states all have a kernel runs as it is, on the whole batch."""
        paths = {module: path for path, module in model.named_modules()}
        for module, mixer in self._calls.items():
            shapes = [(self._states[index].is_convolution, self._pools[index].shape[1:]) for index in mixer.states]
            if packs and self._scans.can_run(module, shapes):
                replacements = self._scans.forwards_for(module, paths)
                self._packed += mixer.states
            else:
                replacements = {module: wraps(module.forward)(partial(in_python, self._run, mixer, module.forward))}
                self._has_groups = True
            for target, forward in replacements.items():
                self._own_forwards.setdefault(target, target.forward)
                patches.callback(setattr, target, "forward", target.forward)
                target.forward = forward

    @contextlib.contextmanager
    def as_written(self) -> Iterator[None]:
        """Meanwhile the modules are as `install` found them."""
        with contextlib.ExitStack() as patches:
            for module, forward in self._own_forwards.items():
                patches.enter_context(replacing(module, "forward", forward))
            yield

    def allocate(self, count: int) -> None:
        for size in 1, count:  # to free the old ones first
            self._pools = [pool.new_empty(size, *pool.shape[1:]) for pool in self._pools]
            for index in self._packed:
                self._states[index].holder[self._states[index].key] = self._pools[index]

    def copy(self, source: int | None, target: int) -> None:
        for pool in self._pools:
            if source is None:
                pool[target].zero_()
            else:
                pool[target].copy_(pool[source])

    def expect(self, batch: PagedBatch) -> None:
        """Group the spans of the next run."""
        self._groups = []
        self._scans.expect(batch)
        if not self._has_groups:
            return
        device, largest = self._pools[0].device, max(pool[0].nbytes for pool in self._pools)
        size = max(1, _GROUP_BYTES * (1 if device.type == "cpu" else 8) // largest)
        if batch.recurrent_indices is not None:  # one row each, and the host may not know whose
            every_row = torch.arange(len(batch.recurrent_indices), device=device)
            for start in range(0, len(every_row), size):
                own = slice(start, start + size)
                listed_rows = list(range(len(every_row))[own])
                self._groups.append(_Group(listed_rows, every_row[own], 1, batch.recurrent_indices[own]))
            return
        ordered = sorted(batch.spans, key=lambda span: (span.num_rows, span.recurrent_index))
        for length, alike in groupby(ordered, key=lambda span: span.num_rows):
            listed = list(alike)
            for group in (listed[start : start + size] for start in range(0, len(listed), size)):
                rows = [span.offset + row for span in group for row in range(length)]
                first, *_ = indices = [span.recurrent_index for span in group]
                is_run = indices[-1] - first + 1 == len(indices)
                chosen = slice(first, first + len(indices)) if is_run else upload(indices, device)
                self._groups.append(_Group(rows, upload(rows, device), length, chosen))

    def begin(self, batch: PagedBatch) -> None:
        """At the start of a run."""
        if self._packed:
            self._scans.begin(batch)

    def _run(self, mixer: _Mixer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        outputs = []
        for group in self._groups:
            own = [
                leaf if axes is None else _unpacked(leaf, axes, group)
                for leaf, axes in zip(leaves, mixer.input_axes, strict=True)
            ]
            own_args, own_kwargs = tree_unflatten(own, structure)
            for index in mixer.states:
                self._states[index].holder[self._states[index].key] = self._pools[index][group.indices]
            with self._live.narrowed_to(group.listed_rows):
                own_output, output_structure = tree_flatten(forward(*own_args, **own_kwargs))
            for index in mixer.states:
                self._pools[index][group.indices] = self._states[index].holder.pop(self._states[index].key)
            outputs.append(own_output)
        columns = zip(zip(*outputs, strict=True), mixer.output_axes, strict=True)
        packed = [parts[0] if axes is None else self._joined(parts, axes) for parts, axes in columns]
        return tree_unflatten(packed, output_structure)

    def _joined(self, parts: Sequence[Tensor], axes: Axes) -> Tensor:
        rows = torch.cat([part.movedim(axes, (0, 1)).flatten(0, 1) for part in parts])
        order = torch.cat([group.rows for group in self._groups])
        return torch.empty_like(rows).index_copy_(0, order, rows)[None].movedim((0, 1), axes)


def _unpacked(packed: Tensor, axes: Axes, group: _Group) -> Tensor:
    return packed.movedim(axes, (0, 1))[0][group.rows].unflatten(0, (-1, group.length)).movedim((0, 1), axes)


def _axes_of(leaf: Any) -> Axes | None:
    if not isinstance(leaf, Tensor) or TRIAL_ROWS not in leaf.shape:
        return None
    position_axis = leaf.shape.index(TRIAL_ROWS)
    if leaf.shape.count(TRIAL_ROWS) > 1 or 1 not in leaf.shape[:position_axis]:
        raise UnsupportedError(
            f"a recurrent module takes or gives a tensor of shape {list(leaf.shape)}, which can't be packed"
        )
    return leaf.shape.index(1), position_axis
