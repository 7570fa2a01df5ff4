"""Arithmetic and activations on strided tensors. An element's result doesn't depend on where it lies."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Pointer,
    exp2,
    is_given,
    load,
    magnitude,
    routine,
    splat,
    sqrt,
    stack_floats,
    store,
    store_first,
    where_below,
)
from omni.kernels.cpu.team import Floats, claim_runs, job_of, kernel

Operand = Tensor | float

MAX_AXES = 4  # that are longer than 1

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(7)
ABS, SQRT, RSQRT, EXP, SIGMOID, SILU, TANH, GELU, GELU_TANH, SOFTPLUS = range(7, 17)

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

_new_lanes = stack_floats(LANES)


class _Map(NamedTuple):
    operation: int
    out: Floats
    left: Floats
    right: Floats
    left_value: float  # for a missing operand
    right_value: float
    size_0: int
    size_1: int
    size_2: int
    size_3: int
    out_0: int  # strides
    out_1: int
    out_2: int
    out_3: int
    left_0: int
    left_1: int
    left_2: int
    left_3: int
    right_0: int
    right_1: int
    right_2: int
    right_3: int


@routine
def _exp(x: Any) -> Any:
    return exp2(x * splat(LOG2_E))


@routine
def _over_logistic(dividend: Any, x: Any) -> Any:
    """`dividend * sigmoid(x)`."""
    return dividend / (splat(1.0) + exp2(x * splat(-LOG2_E)))


@routine
def _tanh(x: Any) -> Any:
    """Near zero by its series, since the quotient would lose its digits there."""
    square = x * x
    terms = splat(-1 / 3) + square * (splat(2 / 15) + square * (splat(-17 / 315) + square * splat(62 / 2835)))
    return where_below(square, splat(0.0625), x + x * square * terms, _over_logistic(splat(2.0), x + x) - splat(1.0))


@routine
def _gelu(x: Any) -> Any:
    """The normal tail is Abramowitz and Stegun's 26.2.17, which is within 7.5e-8."""
    t = splat(1.0) / (splat(1.0) + magnitude(x) * splat(0.2316419))
    high_terms = splat(1.781477937) + t * (splat(-1.821255978) + t * splat(1.330274429))
    terms = t * (splat(0.319381530) + t * (splat(-0.356563782) + t * high_terms))
    tail = terms * _exp(x * x * splat(-0.5)) * splat(1 / math.sqrt(2 * math.pi))
    return x * where_below(x, splat(0.0), tail, splat(1.0) - tail)


@routine
def _softplus(x: Any) -> Any:
    """The logarithm of 1 + u is twice the inverse tanh of u / (2 + u), whose series is short for u up to 1."""
    u = _exp(splat(0.0) - magnitude(x))
    z, series = u / (splat(2.0) + u), splat(0.0)
    for degree in range(15, 0, -2):
        series = series * z * z + splat(2 / degree)
    return where_below(x, splat(0.0), splat(0.0), x) + z * series


@routine
def _apply(operation: int, x: Any, y: Any) -> Any:
    if operation == COPY:
        return x
    if operation == ADD:
        return x + y
    if operation == SUBTRACT:
        return x - y
    if operation == MULTIPLY:
        return x * y
    if operation == DIVIDE:
        return x / y
    if operation == MAXIMUM:  # these two keep a NaN on the left
        return where_below(x, y, y, x)
    if operation == MINIMUM:
        return where_below(y, x, y, x)
    if operation == ABS:
        return magnitude(x)
    if operation == SQRT:
        return sqrt(x)
    if operation == RSQRT:
        return splat(1.0) / sqrt(x)
    if operation == EXP:
        return _exp(x)
    if operation == SIGMOID:
        return _over_logistic(splat(1.0), x)
    if operation == SILU:
        return _over_logistic(x, x)
    if operation == TANH:
        return _tanh(x)
    if operation == GELU:
        return _gelu(x)
    if operation == GELU_TANH:
        return _over_logistic(x, x * splat(_GELU_SLOPE) * (splat(1.0) + x * x * splat(0.044715)))
    return _softplus(x)


@routine
def read_lanes(source: Pointer, stride: int, count: int) -> Any:
    """A vector of which the first `count` lanes matter. Nothing past those is read."""
    if stride == 1 and count >= LANES:
        return load(source)
    if stride == 0:
        return splat(source[0])
    lanes = _new_lanes()
    store(lanes, splat(0.0))
    for lane in range(min(count, LANES)):
        lanes[lane] = source[lane * stride]
    return load(lanes)


@routine
def _map_line(job: _Map, out: Pointer, left: Pointer, right: Pointer) -> None:
    x, y, lanes = splat(job.left_value), splat(job.right_value), _new_lanes()
    for index in range(0, job.size_3, LANES):
        count = job.size_3 - index
        if is_given(job.left):
            x = read_lanes(left + index * job.left_3, job.left_3, count)
        if is_given(job.right):
            y = read_lanes(right + index * job.right_3, job.right_3, count)
        result = _apply(job.operation, x, y)
        if job.out_3 == 1:
            store_first(out + index, result, count)
        else:
            store(lanes, result)
            for lane in range(min(count, LANES)):
                out[(index + lane) * job.out_3] = lanes[lane]


@routine
def _map_vectors(job: _Map, operation: int, out: Pointer, left: Pointer, right: Pointer) -> None:
    """For a line of whole vectors. With a constant `operation`, its loop has no choice left to make."""
    if job.right_3:
        for index in range(0, job.size_3, LANES):
            store(out + index, _apply(operation, load(left + index), load(right + index)))
    else:
        y = splat(right[0] if is_given(job.right) else job.right_value)
        for index in range(0, job.size_3, LANES):
            store(out + index, _apply(operation, load(left + index), y))


@kernel(_Map)
def map_elements(team: Pointer) -> None:
    job = job_of(team)
    is_dense = job.size_3 % LANES == 0 and job.out_3 == 1 and job.left_3 == 1 and job.right_3 <= 1
    common = job.operation if is_dense else -1
    for first, end in claim_runs(team, job.size_0):
        for i in range(first, end):
            for j in range(job.size_1):
                for k in range(job.size_2):
                    out = job.out + (i * job.out_0 + j * job.out_1 + k * job.out_2)
                    left = job.left + (i * job.left_0 + j * job.left_1 + k * job.left_2)
                    right = job.right + (i * job.right_0 + j * job.right_1 + k * job.right_2)
                    if common == MULTIPLY:
                        _map_vectors(job, MULTIPLY, out, left, right)
                    elif common == COPY:
                        _map_vectors(job, COPY, out, left, right)
                    elif common == ADD:
                        _map_vectors(job, ADD, out, left, right)
                    elif common == SILU:
                        _map_vectors(job, SILU, out, left, right)
                    else:
                        _map_line(job, out, left, right)


def can_map(shape: tuple[int, ...]) -> bool:
    return len(shape) - shape.count(1) <= MAX_AXES


def map_into(out: Tensor, operation: int, left: Operand, right: Operand = 0.0) -> Tensor:
    """The tensors are float32, and broadcast to `out`. It may be one of them, and otherwise overlaps neither."""
    shape, addresses, values, strides = tuple(out.shape), [], [], [out.stride()]
    for operand in left, right:
        addresses.append(operand.data_ptr() if isinstance(operand, Tensor) else 0)
        values.append(0.0 if isinstance(operand, Tensor) else float(operand))
        strides.append(_broadcast_strides(operand, shape) if isinstance(operand, Tensor) else (0,) * len(shape))
    axes = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[0][axis])
    # The outermost axis is shared among threads, and the innermost is read as vectors. Any gap lies between them.
    places = [*axes[:-1], *[None] * (MAX_AXES - max(1, len(axes))), axes[-1] if axes else None]
    sizes = [1 if axis is None else shape[axis] for axis in places]
    steps = [0 if axis is None else each[axis] for each in strides for axis in places]
    if count := math.prod(shape):
        map_elements((operation, out.data_ptr(), *addresses, *values, *sizes, *steps), work=2 * count)
    return out


def _broadcast_strides(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    own = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
    fits = len(own) == len(shape) and all(size in (1, wanted) for size, wanted in zip(own, shape, strict=True))
    if tensor.dtype is not torch.float32 or not fits:
        raise ValueError(
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)} can't be read as float32 {list(shape)}"
        )
    strides = (0,) * (len(shape) - tensor.ndim) + tensor.stride()
    return tuple(stride * (size != 1) for stride, size in zip(strides, own, strict=True))
