"""numpy's functions on traced values, each in terms of operations."""

from collections.abc import Callable, Sequence
from copy import copy as _copy
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar, get_args

import numpy as np

from omni.program import operations as op
from omni.program.device import HOST
from omni.program.tape import refusal
from omni.program.traced import FUNCTIONS, Traced
from scheduling.capture import as_floats

Function = TypeVar("Function", bound=Callable[..., Any])

_LARGEST = float(np.finfo(np.float32).max)
_GIVE_TRUTHS = ("greater", "less", "equal", "not_equal", "logical", "is")
# What numpy does in place of these, when every operand is a truth.
_ON_TRUTHS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


def _traces(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _operands(*values: Any) -> list[Traced]:
    widest = max((each for each in values if isinstance(each, Traced)), key=lambda each: each.ndim)
    return [widest.operand(each) for each in values]


def _as_truth(x: Traced, is_bool: bool = True) -> Traced:
    x.is_bool = is_bool
    return x


def _elementwise(name: str, *values: Any) -> Traced:
    first, *others = operands = _operands(*values)
    if name in _ON_TRUTHS and all(each.is_bool for each in operands):
        name = _ON_TRUTHS[name]
    if name not in (*get_args(op.UnaryName), *get_args(op.BinaryName)):
        raise refusal("&, |, ^ and ~ take only truths: put each comparison in parentheses, or use astype(bool)")
    result = first.apply(op.Binary if others else op.Unary, *others, function=name)
    return _as_truth(result, name.startswith(_GIVE_TRUTHS) or (first.is_bool and name == "absolute"))


@_traces("power")
def _power(x: Any, exponent: Any) -> Traced:
    if isinstance(exponent, int | float) and exponent in (2, 0.5):  # much the commonest, and much quicker
        return _elementwise("square" if exponent == 2 else "sqrt", x)
    return _elementwise("float_power", x, exponent)


@_traces("astype")
def _astype(x: Traced, dtype: Any, *, copy: bool = True) -> Any:
    if (kind := np.dtype(dtype)).kind != "b" and (kind.itemsize < 4 or kind.kind not in "fi") and not x.is_bool:
        raise refusal(f"a program computes in float32, and can't round as {kind} does. A capture has its own dtype")
    return x != 0 if kind.kind == "b" else _as_truth(_copy(x) if kind.kind == "f" else _elementwise("trunc", x), False)


@_traces("where")
def _where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    first, *others = _operands(condition, if_true, if_false)
    return _as_truth(first.apply(op.Where, *others), all(each.is_bool for each in others))


@_traces("clip")
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for function, bound in (np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max):
        x = x if bound is None else function(x, bound)
    return _copy(x)


@_traces("full_like")
def _full_like(x: Traced, fill_value: Any) -> Traced:
    return x.filled_with(fill_value)


@_traces("nan_to_num")
def _nan_to_num(x: Any, nan: float = 0.0, posinf: float = _LARGEST, neginf: float = -_LARGEST) -> Any:
    return np.where(np.isnan(x), nan, np.where(x == np.inf, posinf, np.where(x == -np.inf, neginf, x)))


@_traces("dot")
def _dot(x: Any, matrix: Any) -> Traced:
    if isinstance(matrix, Traced):
        raise refusal("np.dot of two traced values would mix positions: write (x * y).sum(-1) for each row's own")
    return _matmul(x, matrix)


@_traces("outer")
def _outer(x: Any, vector: Any) -> Any:
    if not isinstance(x, Traced) or x.ndim != 1 or isinstance(vector, Traced):
        raise refusal("np.outer takes a traced value with one number for each position, and then an array")
    return x[:, None] * as_floats(vector).ravel()


@_traces("einsum")
def _einsum(subscripts: str, *operands: Any) -> Any:
    """It multiplies all the operands out, and then sums."""
    sources, _, result = subscripts.replace(" ", "").partition("->")
    terms, letters = sources.split(","), result + "".join(sorted(set(sources) - {",", *result}))
    if not (result and letters.isalpha() and len(terms) == len(operands)):
        raise refusal('np.einsum needs a letter for each axis, and its result spelled out, as in "rhd,hdk->rhk"')
    product: Any = 1
    for term, operand in zip(terms, operands, strict=True):
        operand = operand if isinstance(operand, Traced) else as_floats(operand)
        if (
            not len(set(term)) == len(term) == operand.ndim
            or isinstance(operand, Traced) != (term.find(result[0]) == 0)
            or result[0] in term[1:]
        ):
            raise refusal(
                f"{term!r} must name each axis once, and only traced values have the positions' {result[0]!r} first"
            )
        ordered = operand.transpose([term.index(letter) for letter in letters if letter in term])
        product = product * ordered[tuple(slice(None) if letter in term else None for letter in letters)]
    return product.sum(tuple(range(len(result), len(letters))))


@_traces("matmul")
def _matmul(x: Any, matrix: Any) -> Traced:
    if not isinstance(x, Traced) or x.ndim < 2 or (isinstance(matrix, Traced) and not x.ndim == matrix.ndim == 3):
        raise refusal("this product would mix positions: write x @ array, or (x * y).sum(-1) for each row's own")
    if isinstance(matrix, Traced | op.Constant):
        return x.apply(op.MatMul, x.operand(matrix))
    if (matrix := as_floats(matrix)).ndim not in (1, 2):
        raise refusal(f"@ takes a vector or a matrix, and this array has the shape {list(matrix.shape)}")
    product = x.apply(op.MatMul, x.constant(matrix.reshape(len(matrix), -1)))
    return product if matrix.ndim == 2 else product[..., 0]


def _along(x: Traced, axis: Any, function: Callable[[Traced], Traced]) -> Traced:
    """Apply what works on the last axis to any other."""
    axis, last = x.axis(axis), x.ndim - 1
    return function(x.swapped(axis, last)).swapped(axis, last)


def _reduce(name: str, x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    is_bool = x.is_bool and name in ("amax", "amin")
    for each in sorted(map(x.axis, axis if isinstance(axis, tuple) else [axis]), reverse=True):
        x = _along(x, each, lambda last: last.apply(op.Reduce, function=name))
        x = x if keepdims else x.with_axes(each, each + 1, [])
    return _as_truth(_copy(x), is_bool)


@_traces("var")
def _var(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = (x - x.mean(axis, keepdims=True)) ** 2
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    return squares.sum(axis, keepdims=keepdims) / (np.ones_like(x).sum(axis, keepdims=keepdims) - ddof)


@_traces("norm")
def _norm(x: Any, ord: float | None = None, axis: int | None = None, keepdims: bool = False) -> Any:
    if isinstance(axis, tuple) and ord is not None:
        raise refusal("a matrix's norm can be traced only with no ord")
    if ord in (np.inf, -np.inf):
        return (np.max if ord == np.inf else np.min)(abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, keepdims=keepdims)
    return ((abs(x) ** ord) if ord else x**2).sum(axis, keepdims=keepdims) ** (1 / (ord or 2))


@_traces("vector_norm")
def _vector_norm(x: Traced, *, axis: int | None = None, keepdims: bool = False, ord: float | None = None) -> Any:
    return _norm(x, ord, axis, keepdims)


@_traces("argmax")
def _argmax(x: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    places = _along(x, axis, lambda last: last.apply(op.ArgSort, count=1))
    return places if keepdims else _squeeze(places, axis)


@_traces("argsort")
def _argsort(x: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> Traced:
    """It is stable, which serves for every `kind`."""
    return _along(-x, axis, lambda last: last.apply(op.ArgSort))


@_traces("take_along_axis")
def _take_along_axis(x: Any, indices: Any, axis: int = -1) -> Traced:
    x, indices = _operands(x, indices)
    taken = _along(x, axis, lambda last: last.apply(op.TakeAlong, indices.swapped(x.axis(axis), x.ndim - 1)))
    return _as_truth(taken, x.is_bool)


@_traces("sort")
def _sort(x: Traced, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> Traced:
    return _take_along_axis(x, _argsort(x, axis), axis)


@_traces("take")
def _take(x: Traced, indices: Any, axis: int | None = None) -> Traced:
    return _copy(x[(*[slice(None)] * x.axis(axis), indices)])


@_traces("squeeze")
def _squeeze(x: Traced, axis: int | None = None) -> Traced:
    if axis is None:
        raise refusal("sizes are unknown while a program is traced, so squeeze needs its axis")
    return x.with_axes(x.axis(axis), x.axis(axis) + 1, [])


@_traces("expand_dims")
def _expand_dims(x: Traced, axis: int) -> Traced:
    return x.with_axes(place := x.axis(axis, x.ndim + 1), place, [1])


@_traces("concatenate")
def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Traced:
    first, *others = operands = _operands(*arrays)
    result = first.apply(op.Concatenate, *others, axis=first.axis(axis))
    return _as_truth(result, all(each.is_bool for each in operands))


@_traces("stack")
def _stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    return _concatenate([_expand_dims(each, axis) for each in _operands(*arrays)], axis)


@_traces("split")
def _split(x: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    before = [slice(None)] * (axis := x.axis(axis))
    if np.ndim(indices_or_sections):
        return [x[(*before, slice(*ends))] for ends in pairwise([None, *indices_or_sections, None])]
    sections = x.with_axes(axis, axis + 1, [int(indices_or_sections), -1])
    return [sections[(*before, index)] for index in range(indices_or_sections)]


@_traces("cumsum")
def _cumsum(x: Traced, axis: int | None = None) -> Traced:
    if axis is None or axis % x.ndim == 0:
        return _accumulate("add", x, axis)
    return _along(x, axis, lambda last: last.apply(op.RunningSum))


@_traces("column_stack")
def _column_stack(arrays: Sequence[Any]) -> Traced:
    return _concatenate([each[:, None] if np.ndim(each) == 1 else each for each in arrays], 1)


def _accumulate(name: str, x: Traced, axis: int | None = 0) -> Traced:
    if not (axis in (0, -x.ndim) or (axis is None and x.ndim == 1)):
        raise refusal(f"this accumulation can run only along the positions, with axis=0, and it has axis={axis}")
    return _as_truth(x.apply(op.Accumulate, function=name), x.is_bool and name in ("maximum", "minimum"))


FUNCTIONS.update(
    {name: partial(_elementwise, name) for name in (*get_args(op.UnaryName), *get_args(op.BinaryName), *_ON_TRUTHS)},
    **{f"{name}.accumulate": partial(_accumulate, name) for name in get_args(op.AccumulatedName)},
    **{name: partial(_reduce, name) for name in ("sum", "mean", "amax", "amin")},
    max=partial(_reduce, "amax"),
    min=partial(_reduce, "amin"),
    any=lambda x, axis=None, **options: _reduce("amax", x != 0, axis, **options) > 0,
    all=lambda x, axis=None, **options: _reduce("amin", x != 0, axis, **options) > 0,
    std=lambda x, axis=None, **options: np.sqrt(_var(x, axis, **options)),
    argmin=lambda x, axis=None, **options: _argmax(-x, axis, **options),
    count_nonzero=lambda x, axis=None, **options: _reduce("sum", x != 0, axis, **options),
    round=lambda x, decimals=0: _elementwise("round", x * 10.0**decimals) / 10.0**decimals,
    copy=_copy,
    positive=_copy,
    cumprod=lambda x, axis=None: _accumulate("multiply", x, axis),
    zeros_like=lambda x: x.filled_with(0),
    ones_like=lambda x: x.filled_with(1),
    hstack=lambda arrays: _concatenate(arrays, 1),
    reshape=lambda x, shape: x.reshape(shape),
    transpose=lambda x, axes=(): x.transpose(axes),
    swapaxes=lambda x, axis1, axis2: x.swapped(x.axis(axis1), x.axis(axis2)),
    ndim=lambda x: x.ndim,
    shape=lambda x: x.shape,
)


def run_or_trace(kind: Callable[..., op.Operation], *values: Any, **fields: Any) -> Any:
    """One operation on traced values, or else on arrays, so that a function can be tried on captured rows."""
    if any(isinstance(each, Traced) for each in values):
        first, *others = _operands(*values)
        return first.apply(kind, *others, **fields)
    arrays = [as_floats(each) for each in values]
    shape = max((each.shape for each in arrays), key=len)
    return kind((), **fields).run(HOST, *(each if each.ndim else np.full(shape, each) for each in arrays))


def softmax(x: Any) -> Any:
    """Over the last axis."""
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def top_k(x: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest values on the last axis, from the largest down, and their places."""
    if not 1 <= k <= op.MAX_VALUES:
        raise refusal(f"k is {k}: it must be at least 1, and no more than there are values")
    places = run_or_trace(op.ArgSort, x, count=int(k))
    return run_or_trace(op.TakeAlong, x, places), places
