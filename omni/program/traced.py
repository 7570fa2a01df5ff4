"""What stands in for an array while a function is traced. It follows numpy's rules, and writes down what is done to it.

A client knows no site's width, so a traced value knows only how many axes it has. The server checks the sizes.
"""

import operator
import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from omni.program import operations as op
from omni.program.tape import Tape, refusal
from scheduling.capture import as_floats, as_plain

# What traces each of numpy's functions, by its name. `omni.program.numpy_functions` fills it in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_METHODS = (
    *("sum", "mean", "max", "min", "std", "var", "any", "all", "argmax", "argmin", "argsort", "cumsum", "cumprod"),
    *("clip", "dot", "take", "squeeze", "swapaxes", "copy", "astype", "round"),
)
_EVERYTHING = slice(None)


class Size:
    """That of one axis of a traced value. Only `reshape` can take it."""

    def __init__(self, owner: "Traced", axis: int) -> None:
        self.owner, self.axis, self.counts_rows = owner, axis, axis == 0

    def _refuse(self, *_: object) -> NoReturn:
        if self.counts_rows:
            raise refusal("the number of rows differs from step to step, so only reshape can take it")
        raise refusal("a width is unknown while a program is traced: take it from client.info(), or from an array")

    __index__ = __float__ = __bool__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __pow__ = __eq__ = __lt__ = __gt__ = __array__ = _refuse
    __hash__ = object.__hash__


@dataclass
class _View:
    """As in numpy, a slice or a reshaped value follows its base, and a change to it changes the base."""

    base: "Traced"
    derive: Callable[[int], int]  # from the base's index to the view's
    merge: Callable[[int, int], int]  # from the base's index and the changed view's to the changed base's
    seen: int  # the base's index when the view was last derived


class _Masked:
    """What `x[mask]` gives. Its size is unknown, so it serves only for an update in place, such as `x[mask] += 1`."""

    def __init__(self, value: "Traced") -> None:
        self.value = value  # of every row

    def _update(self, function: str, other: Any) -> Self:
        return self._refuse() if isinstance(other, Traced | _Masked) else type(self)(_call(function, self.value, other))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise refusal("x[mask] has no fixed shape, so it takes only += and the like, with an array: use np.where")

    __iadd__, __isub__, __imul__, __itruediv__ = (
        partialmethod(update, name) for update in [_update] for name in ("add", "subtract", "multiply", "divide")
    )
    __array__ = __array_ufunc__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __getattr__ = (
        _refuse
    )


class Traced(NDArrayOperatorsMixin):
    def __init__(self, tape: Tape, index: int, ndim: int = 2, *, is_bool: bool = False) -> None:
        if ndim > op.MAX_AXES:
            raise refusal(f"a value has {ndim} axes, and the limit is {op.MAX_AXES}")
        self.tape, self.ndim, self.is_bool = tape, ndim, is_bool
        self.on_change: Callable[[int], int] | None = None  # a site's, which gives the index of what it then holds
        self._index = index
        self._view: _View | None = None
        self._is_strided = False  # whether numpy's view would be out of order in memory, or have gaps

    @property
    def index(self) -> int:
        """Of its present value on the tape."""
        if (view := self._view) is not None and (latest := view.base.index) != view.seen:
            self._index, view.seen = view.derive(latest), latest
        return self._index

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(Size(self, axis) for axis in range(self.ndim))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool if self.is_bool else np.float32)

    def apply(self, kind: Callable[..., op.Operation], *others: "Traced", ndim: int = 0, **fields: Any) -> "Traced":
        """The result of an operation on it and the `others`. Unless `ndim` is given, it has as many axes."""
        if any(each.tape is not self.tape for each in others):
            raise refusal("this value comes from the tracing of another program")
        inputs = tuple(each.index for each in (self, *others))
        return Traced(self.tape, self.tape.add(kind(inputs, **fields)), ndim or self.ndim)

    def operand(self, value: Any, ndim: int = 0) -> "Traced":
        """Anything that numpy would broadcast against a value with this many axes, which by default is its own."""
        ndim = ndim or self.ndim
        if isinstance(value, Traced):
            if value.ndim != ndim:
                raise refusal(
                    f"a value with {value.ndim} axes meets one with {ndim}, so numpy would mix positions: "
                    "use keepdims=True, or add an axis with [:, None]"
                )
            return value
        if isinstance(value, op.Constant):
            return self.constant(value)
        array = as_floats(value)
        if array.ndim > ndim or (array.ndim == ndim and len(array) != 1):
            raise refusal(
                f"an array of the shape {list(array.shape)} would give each position its own values, and a program "
                "treats all positions alike"
            )
        constant = self.constant(array.reshape((*[1] * (ndim - array.ndim), *array.shape)[1:]))
        constant.is_bool = "bool" in str(getattr(value, "dtype", None) or np.asarray(value).dtype)
        return constant

    def constant(self, values: np.ndarray | op.Constant) -> "Traced":
        """Each of whose rows holds these values. They are copied, since the caller may change them later."""
        constant = values if isinstance(values, op.Constant) else op.Constant((), np.array(values))
        return Traced(self.tape, self.tape.add(constant), constant.values.ndim + 1)

    def filled_with(self, value: Any) -> "Traced":
        filled = self.operand(1).apply(op.Where, self.operand(value), self)
        return _call("astype", filled, bool) if self.is_bool else filled

    def become(self, value: "Traced") -> None:
        """Change in place."""
        index = self.operand(value).index
        if (view := self._view) is not None:
            base = view.base
            base.become(Traced(self.tape, view.merge(base.index, index), base.ndim))
        else:
            self._index = index if self.on_change is None else self.on_change(index)

    def axis(self, axis: Any, ndim: int = 0) -> int:
        """From 1 up, since the first is that of the positions."""
        ndim = ndim or self.ndim
        if axis is not None and not -ndim <= axis < ndim:
            raise refusal(f"axis {axis} is out of range for a value with {ndim} axes")
        if ndim == 1:
            raise refusal("this value's only axis is that of the positions, which it would mix: add one with [:, None]")
        if axis is None or axis % ndim == 0:
            raise refusal(f"axis={axis} would mix positions: name an axis within a row, such as axis=-1")
        return operator.index(axis) % ndim

    def reshape(self, *shape: Any) -> "Traced":
        first, *sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        if not (first.counts_rows if isinstance(first, Size) else first == -1):
            raise refusal("reshape must keep one row for each position: begin its shape with -1, or with x.shape[0]")
        unknown = [size for size in sizes if isinstance(size, Size)]
        add, like = self.tape.add, unknown[0].owner if unknown else self
        if (
            unknown
            and [(each.owner is like, each.axis) for each in unknown] == [(True, at) for at in range(1, like.ndim)]
            and len(unknown) == len(sizes)
        ):
            like_index = like.index
            view = self._viewed(like.ndim, lambda base: add(op.ReshapeAs((base, like_index))), self._reshape_back)
        else:
            sizes = [-1 if isinstance(size, Size) and not size.counts_rows else operator.index(size) for size in sizes]
            if sizes.count(-1) + (not isinstance(first, Size)) > 1:
                raise refusal(
                    "reshape can work out only one size, and must keep one row for each position: give numbers"
                )
            view = self.with_axes(1, self.ndim, sizes)
        if self._is_strided and self.ndim > 2 and view._view is not None:
            view._view.derive = view._view.merge = _refuse_unclear_view
        return view

    def _reshape_back(self, base: int, view: int) -> int:
        return self.tape.add(op.ReshapeAs((view, base)))

    def with_axes(self, start: int, stop: int, sizes: Sequence[int]) -> "Traced":
        """A view in which the axes from `start` up to `stop` are replaced by axes of these sizes."""
        add, ndim = self.tape.add, self.ndim - (stop - start) + len(sizes)
        return self._viewed(
            ndim,
            lambda base: add(op.Reshape((base,), start, stop, tuple(sizes))),
            self._reshape_back,
        )

    def swapped(self, first: int, second: int) -> "Traced":
        def swap(index: int) -> int:
            return index if first == second else self.tape.add(op.SwapAxes((index,), first, second))

        return self._viewed(self.ndim, swap, lambda _, view: swap(view), is_strided=first != second)

    def transpose(self, *axes: Any) -> "Traced":
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        order, result, present = [axis % self.ndim for axis in order], self, list(range(self.ndim))
        if sorted(order) != present or order[0]:
            raise refusal("a transpose must name every axis and keep the positions first: write x @ W, not W @ x.T")
        for place, axis in enumerate(order):
            other = present.index(axis)
            result, present[place], present[other] = result.swapped(place, other), axis, present[place]
        return result

    def __getitem__(self, key: Any) -> Any:
        if self._mask_in(key) is not None:
            return _Masked(copy(self))
        result, is_view = self._select(key)
        return result if is_view else copy(result)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (mask := self._mask_in(key)) is None:
            target = self._select(key)[0]
            target.become(target.filled_with(value))
        elif isinstance(value, Traced):
            raise refusal("x[mask] has no fixed shape, so it can't take a traced value: use np.where")
        else:
            value = self.filled_with(value.value if isinstance(value, _Masked) else value)
            self.become(_call("where", mask, value, self))

    def _mask_in(self, key: Any) -> "Traced | None":
        """With as many axes as it has itself."""
        mask, *rest = _as_tuple(key) or [None]
        if not (isinstance(mask, Traced) and mask.is_bool and all(each is ... or each == _EVERYTHING for each in rest)):
            return None
        return mask.with_axes(mask.ndim, mask.ndim, [1] * (self.ndim - mask.ndim))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(name, *inputs, out=out and out[0], **options)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function.__name__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return self.transpose(*reversed(range(self.ndim)))
        if name in _METHODS:
            return partial(_call, name, self)
        if name.startswith("_") or name in ("detach", "tolist"):  # which `as_floats` and `as_plain` ask about
            raise AttributeError(name)
        raise refusal(f"a traced value has no {name!r}: it takes numpy's functions, as the page on programs lists them")

    def __copy__(self, *_: object) -> "Traced":
        return Traced(self.tape, self.index, self.ndim, is_bool=self.is_bool)

    __deepcopy__ = __copy__

    def __bool__(self) -> NoReturn:
        raise refusal("Python can't branch on a traced value, since the function runs only once: use np.where")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise refusal("a traced value has no numbers yet, so it can't become an array, a number or an index")

    __float__ = __int__ = __index__ = __array__

    def __len__(self) -> NoReturn:
        raise refusal("a program can't count or loop over its rows: in a reshape, write x.shape[0] or -1")

    __iter__ = __len__

    def __repr__(self) -> str:
        return f"<a traced value with {self.ndim} axes>"

    def _select(self, key: Any) -> tuple["Traced", bool]:
        """A view, and whether numpy would give one too."""
        parts = [each if isinstance(each, Traced) else as_plain(each) for each in _as_tuple(key)]
        if any(isinstance(each, Traced) for each in parts):
            raise refusal("a traced value can't be an index: use np.where or np.take_along_axis")
        num_missing = self.ndim - sum(each is not None and each is not Ellipsis for each in parts)
        if num_missing < 0:
            raise refusal(f"there are too many indices for a value with {self.ndim} axes")
        if Ellipsis in parts:
            at = parts.index(Ellipsis)
            parts[at : at + 1] = [_EVERYTHING] * num_missing
        if parts[:1] != [_EVERYTHING]:
            raise refusal("the first index would choose among positions: leave it as ':', and use `positions`")
        lists = [at for at, each in enumerate(parts) if isinstance(each, list | tuple)]
        picks = [at for at, each in enumerate(parts) if isinstance(each, list | tuple | int)]
        if len(lists) > 1 or (lists and picks[-1] - picks[0] >= len(picks)):
            raise refusal("numpy pairs these indices, and may move their axis before the positions: take them in turn")
        result, axis = self, 1
        for part in parts[1:]:
            if part is None:
                result = result.with_axes(axis, axis, [1])
            elif type(part) is int:
                result, axis = result._taken(axis, [part]).with_axes(axis, axis + 1, []), axis - 1
            elif part != _EVERYTHING:
                result = result._taken(axis, _as_index(part))
            axis += 1
        return result, not lists

    def _taken(self, axis: int, index: op.Slice | list[int]) -> "Traced":
        add = self.tape.add
        return self._viewed(
            self.ndim,
            lambda base: add(op.Take((base,), axis, index)),
            lambda base, view: add(op.Put((base, view), axis, index)),
            is_strided=True,
        )

    def _viewed(
        self, ndim: int, derive: Callable[[int], int], merge: Callable[[int, int], int], *, is_strided: bool = False
    ) -> Self:
        view = type(self)(self.tape, derive(self.index), ndim, is_bool=self.is_bool)
        view._view, view._is_strided = _View(self, derive, merge, self.index), is_strided or self._is_strided
        return view


def _call(name: str, *args: Any, out: Any = None, dtype: Any = None, **kwargs: Any) -> Any:
    if name not in FUNCTIONS:
        raise refusal(f"np.{name} can't be traced: the page on programs lists the functions that can")
    if not isinstance(out, Traced | None):
        raise refusal("an array can't hold a traced value: write a = a + b, not a += b")
    if dtype is not None and np.dtype(dtype).kind != "f" and name != "astype" and not name.endswith("_like"):
        raise refusal(f"np.{name} computes in float32 here, and not in {np.dtype(dtype)}: convert with astype")
    if dtype is not None:  # `astype` itself is left nothing to do
        args = FUNCTIONS["astype"](args[0], dtype) if isinstance(args[0], Traced) else args[0], *args[1:]
    try:
        result = args[0] if name == "astype" and dtype is not None else FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        raise refusal(f"np.{name} can't be traced so: {re.sub(r'^[^ ]+[(][)]', 'it', str(error))}") from None
    if out is not None:
        out.become(result)
    return result if out is None else out


def _refuse_unclear_view(*_: int) -> NoReturn:
    raise refusal(
        "numpy may copy a sliced or transposed value to reshape it, so a change in place is unclear: use copy()"
    )


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _as_index(part: Any) -> op.Slice | list[int]:
    if isinstance(part, slice):
        return op.Slice(
            *(None if each is None else operator.index(each) for each in (part.start, part.stop, part.step))
        )
    places = np.asarray(part)
    if places.ndim != 1 or places.dtype.kind not in "iub":
        raise refusal("an index must be a slice, a whole number, a flat list of them or a flat mask")
    return [int(place) for place in (np.flatnonzero(places) if places.dtype == bool else places)]
