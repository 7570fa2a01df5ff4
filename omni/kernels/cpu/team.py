"""Compiles kernels, and runs them on torch's own OpenMP threads.

numba's `parallel=True` would start a second pool, whose idle threads spin on the cores that torch's need.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import cfunc, types
from numba.core import event
from numba.core.cgutils import alloca_once_value, make_anonymous_struct, unpack_tuple
from numba.extending import intrinsic
from torch import Tensor

from omni.kernels.cpu.simd import Pointer, instruction, routine
from omni.runtime import progress

# The types of a job's fields, beside int and float. Python gives an address, and the kernel sees a pointer.
Floats = Annotated[Pointer, types.CPointer(types.float32)]
Ints = Annotated[Pointer, types.CPointer(types.int32)]
Longs = Annotated[Pointer, types.CPointer(types.int64)]

# A kernel's argument points at these, and then at its job. Those before THREADS start each run at zero.
# Only a `Chain` uses STATE, RUN and ENTRY.
CLAIMED, REFUSED, STATE, THREADS, RUN, ENTRY, JOB = range(7)

# Below about this many multiply-adds, waking the other threads costs more than they save.
MIN_SHARED_WORK = 1 << 15

# A lookup in torch's extension module finds the libraries that torch is linked to. ctypes releases the GIL.
LINKED = ctypes.CDLL(torch._C.__file__)
_run_on_threads = getattr(LINKED, "GOMP_parallel", None)
if _run_on_threads is not None:
    _run_on_threads.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _run_on_threads.restype = None

_FOLDER = Path(__file__).parent
_SOURCES = sorted([*_FOLDER.glob("*.py"), _FOLDER.with_name("schemes.py"), _FOLDER.with_name("interface.py")])
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()
_functions: list[Any] = []  # compiled code lives only as long as its object


class _CacheMiss(event.Listener):
    """A kernel that comes from numba's cache runs no pass of the compiler."""

    def on_start(self, _: event.Event) -> None:
        progress.compiling("CPU")

    def on_end(self, _: event.Event) -> None:
        pass


def _compiled(function: Callable[..., None], signature: Any) -> Any:
    # numba's cache notices edits only to the function's own file, but names its entries after the function.
    suffix = f"_{_SOURCE_DIGEST[:12]}"
    function.__qualname__ = function.__qualname__.removesuffix(suffix) + suffix
    with event.install_listener("numba:run_pass", _CacheMiss()):
        try:
            return cfunc(signature, cache=True, error_model="numpy")(function)
        except RuntimeError:  # numba found no folder that it can write its cache to
            return cfunc(signature, error_model="numpy")(function)


def _pass_on(arguments: Pointer) -> None:
    emitted(arguments[0])  # type: ignore[name-defined]  # noqa: F821


def compile_function(description: str, signature: Any, emit: Callable[..., None]) -> int:
    """The address of a function with this body, for `function_caller`. `description` must determine the body."""
    arguments = types.Tuple(signature.args)
    body = instruction(types.void(arguments))(lambda builder, values: emit(builder, *unpack_tuple(builder, values)))
    # The body is a global of a new function, since numba doesn't find a closure in its cache again.
    function = FunctionType(_pass_on.__code__, {"emitted": body, "__name__": __name__})
    function.__qualname__ = f"{description.split()[0]}_{hashlib.sha256(description.encode()).hexdigest()[:12]}"
    _functions.append(compiled := _compiled(function, types.void(types.CPointer(arguments))))
    return int(compiled.address)


def function_caller(signature: Any) -> Any:
    """Make `call(address, *arguments)`, for what `compile_function` gave."""

    @instruction(types.void(types.int64, *signature.args))
    def call(builder: Any, address: Any, *arguments: Any) -> None:
        packed = alloca_once_value(builder, make_anonymous_struct(builder, arguments))
        builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [packed.type]).as_pointer()), [packed])

    return call


class Kernel:
    """A function that every thread of a team runs once, on one job: a NamedTuple of ints, floats and pointers.

    It must write only for items that it has claimed, and return only when none is left. So any number of threads may
    run it, and may come late.
    """

    def __init__(self, function: Callable[[Pointer], None], job_class: Any, refusal: str) -> None:
        self.refusal = refusal
        self._function = function
        fields = job_class.__annotations__.values()
        self.num_fields = len(fields)
        self.pointer_fields = [index for index, field in enumerate(fields) if field not in (int, float)]
        scalars = {int: types.int64, float: types.float64}
        job_type = types.NamedTuple([scalars.get(field) or field.__metadata__[0] for field in fields], job_class)
        self._signature = types.void(types.CPointer(types.Tuple([types.int64] * JOB + [job_type])))
        self._layout = struct.Struct("q" * JOB + "".join("d" if field is float else "q" for field in fields))
        self._buffer_type = ctypes.c_int64 * (JOB + len(fields))
        self._compiled: Any = None

    def compile(self) -> None:
        if self._compiled is not None:
            return
        self._compiled = _compiled(self._function, self._signature)
        self.address: int = self._compiled.address
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, job: tuple[Any, ...], work: int) -> None:
        """Run a job of roughly `work` multiply-adds."""
        if self._compiled is None:
            self.compile()
        threads = torch.get_num_threads() if work >= MIN_SHARED_WORK else 1
        team = self._buffer_type()
        self._layout.pack_into(team, 0, 0, 0, 0, threads, 0, 0, *job)
        if (trace := tracer.get()) is not None:
            trace(self, team[JOB:], work)
        elif threads > 1 and _run_on_threads is not None:
            _run_on_threads(self._entry, team, threads, 0)
        else:
            self._entry(team)
        if team[REFUSED]:
            raise ValueError(self.refusal)


# It gets each call in place of the threads: the kernel, the words of its job, and its work.
tracer: ContextVar[Callable[[Kernel, list[int], int], None] | None] = ContextVar("tracer", default=None)


def kernel(job_class: Any, refusal: str = "") -> Callable[[Callable[[Pointer], None]], Kernel]:
    """`refusal` is the error when the kernel calls `refuse`."""
    return lambda function: Kernel(function, job_class, refusal)


def address(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """Kernels read raw memory, so a tensor that isn't what they expect must stop here."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {list(shape)} on the CPU: got {tensor.dtype}, "
            f"shape {list(tensor.shape)}, strides {list(tensor.stride())}, on {tensor.device}"
        )
    return tensor.data_ptr()


@instruction(types.int64(types.CPointer(types.int64), types.int64))
def fetch_add(builder: Any, counter: Any, count: Any) -> Any:
    return builder.atomic_rmw("add", counter, count, "acq_rel")


@intrinsic
def _header(typing_context: Any, team: Any) -> Any:
    header = types.CPointer(types.int64)
    return header(team), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(header))


@routine
def job_of(team: Pointer) -> Any:
    return team[0][JOB]


@routine
def team_size(team: Pointer) -> int:
    return _header(team)[THREADS]


@routine
def refuse(team: Pointer) -> None:
    _header(team)[REFUSED] = 1


@routine
def claim_one(team: Pointer) -> int:
    """The next item that no thread has taken."""
    return fetch_add(_header(team) + CLAIMED, 1)


@routine
def claim_each(team: Pointer, total: int) -> Iterator[int]:
    """Items for this thread, one at a time, until all are taken."""
    item = claim_one(team)
    while item < total:
        yield item
        item = claim_one(team)


@routine
def claim_runs(team: Pointer, total: int) -> Iterator[tuple[int, int]]:
    """The same in runs, each as its first and its end. Runs shrink, so that uneven threads still finish together."""
    header = _header(team)
    while True:
        count = max(
            1, total if header[THREADS] == 1 else (total - fetch_add(header + CLAIMED, 0)) // (2 * header[THREADS])
        )
        first = fetch_add(header + CLAIMED, count)
        if first >= total:
            return
        yield first, min(first + count, total)
