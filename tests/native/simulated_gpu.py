"""A CPU held to a GPU's rules: the host may not wait for a value, and a graph repeats operations, never Python."""

from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from omni.backends import native
from omni.kernels import plain
from omni.kernels.cuda import CudaKernels
from omni.kernels.cuda.forms import OWN
from omni.program.sites import visited_as
from omni.runner.graphs import Graphs
from omni.runner.runner import ModelRunner

aten = torch.ops.aten
_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__", "equal"}
_SIZED_BY_VALUES = {aten.nonzero, aten.bincount, aten.masked_select, aten._unique2, aten._local_scalar_dense}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_recorded = ContextVar("recorded", default=None)


class HostWait(RuntimeError):
    pass


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_blocking_copy = func.__name__ == "new_tensor" or (func is torch.tensor and "device" in kwargs)
        if func.__name__ in _READS or is_blocking_copy:
            raise HostWait(f"{func.__name__} makes the host wait for the device")
        return func(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, func.overloadpacket
        by_mask = kind in _INDEXING and any(each is not None and each.dtype == torch.bool for each in args[1])
        if kind in _SIZED_BY_VALUES or by_mask or func is aten.repeat_interleave.Tensor:
            raise HostWait(f"{func} makes the host wait for the device")
        return _noted(func, args, kwargs)


def _noted(func, args, kwargs):
    result = func(*args, **kwargs)
    if (calls := _recorded.get()) is not None:
        calls.append((func, args, kwargs, result))
    return result


@contextmanager
def never_waiting():
    with _NoReads(), _Operations():
        yield


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def as_kernel(form):
    """One launch, which may read its own arguments."""

    def launch(*args):
        with _unwatched():
            return _noted(form, args, {})

    return launch


KERNELS = {name: {"simulated": as_kernel(getattr(plain, name))} for name in OWN}


class SimulatedGpu(CudaKernels):
    """Its `num_captures` counts the graphs."""

    def __init__(self, device, dtype, forms=KERNELS):
        super().__init__(device, dtype, forms=forms)
        self.num_captures = 0

    def record(self, run):
        run()
        self.num_captures += 1
        token = _recorded.set(calls := [])
        try:
            with never_waiting():
                run()
        finally:
            _recorded.reset(token)
        return lambda: _replay(calls)


def _replay(calls):
    with _unwatched():
        for func, args, kwargs, result in calls:
            for target, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(target, Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class Rig:
    """Starts servers on a `SimulatedGpu`. Once one is serving, a step that waits for the device fails its requests."""

    def __init__(self, monkeypatch):
        self.forms, self.may_wait = KERNELS, False
        self.kernels, self._is_serving = None, False
        self.replayed = []  # each such step's batch, and its graph's kind
        self.eager = []  # the edited sites of each decode step that no graph could run
        self.edited_in_graphs = set()
        prepare = Graphs.prepare
        finish, replay = native._finish_self_check, Graphs.replay

        def kernels_for(*args, **_):
            self.kernels, self._is_serving = SimulatedGpu(*args, forms=self.forms), False
            return self.kernels

        def finish_loading(*args):
            self.kernels.num_captures, self._is_serving = 0, True
            self.replayed.clear()
            return finish(*args)

        def note_and_replay(graphs, graph, inputs, batch):
            self.replayed.append((batch, graph.kind))
            return replay(graphs, graph, inputs, batch)

        def note_and_prepare(graphs, num_rows, read, edits, adapted):
            graph = prepare(graphs, num_rows, read, edits, adapted)
            sites = set(map(visited_as, edits.stages))
            self.edited_in_graphs.update(sites) if graph else self.eager.append(sites)
            return graph

        monkeypatch.setattr(Graphs, "prepare", note_and_prepare)
        monkeypatch.setattr(native, "kernels_for", kernels_for)
        monkeypatch.setattr(native, "_finish_self_check", finish_loading)
        monkeypatch.setattr(Graphs, "replay", note_and_replay)
        for name in ("launch", "offer_guesses"):
            monkeypatch.setattr(ModelRunner, name, self._strictly(getattr(ModelRunner, name)))

    def _strictly(self, phase):
        def run(*args):
            with never_waiting() if self._is_serving and not self.may_wait else nullcontext():
                return phase(*args)

        return run
