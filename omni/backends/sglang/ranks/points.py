"""Hooks on SGLang's modules that show each site whole to an executor, however the ranks share it."""

import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor, nn

from omni.program.executor import MissedSiteError

Terms = list[Tensor]  # whose sum is this rank's share of a site
Change = Callable[[Terms], Terms | None]  # gives what takes their place, if anything
Undo = Callable[[], object]


class Visitor(Protocol):
    """As `Executor`."""

    @property
    def sites(self) -> Container[str]: ...

    @property
    def edited(self) -> Container[str]: ...

    def visit(self, site: str, rows: Tensor) -> object: ...


@dataclass(frozen=True)
class Point:
    """Where a site lies. The stream is changed in place, since a block keeps it while its branches run."""

    module: Any
    side: Literal["input", "output", "heads", "block output", "stream input", "boundary"]
    argument: tuple[int, str] = (0, "hidden_states")  # of an input: its place and its name
    has_residual: bool = True  # of the stream: whether a residual comes after it, and is still to be added
    width: int = -1  # on this rank, if it isn't that of the tensor's last axis
    num_pieces: int = 1  # into which the ranks cut its columns. Neighbours share a piece if they are more
    num_padding: int = 0  # of its last columns, which SGLang added so that they divide among a CPU's ranks
    is_summed: bool = False  # each rank has a term of it
    scale: float = 1.0  # of the site, over the tensor


class Visits:
    """Every rank must have the same `visitor` at any time, since to make a site whole takes all of them."""

    def __init__(self) -> None:
        self.visitor: Visitor | None = None
        self.least_rows = self.most_rows = 0  # a site with fewer isn't reached, and any more are padding
        self.reached: list[str] = []

    def begin(self, visitor: Visitor | None, least_rows: int = 0, most_rows: int = 0) -> None:
        self.visitor, self.least_rows, self.most_rows, self.reached = visitor, least_rows, most_rows, []

    def attach(self, site: str, point: Point) -> Undo:
        def is_wanted() -> bool:
            return self.visitor is not None and site in self.visitor.sites

        return _HOOKS[point.side](point, is_wanted, lambda terms: self._visit(site, point, terms))

    def _visit(self, site: str, point: Point, terms: Terms) -> Terms | None:
        # A fused kernel may hand on rows that are already quantised.
        if self.visitor is None or not all(_holds_floats(each) for each in terms):
            return None
        first = terms[0]
        rows = sum(terms[1:], first).reshape(-1, point.width if point.width > 0 else first.shape[-1])
        if len(rows) < self.least_rows:
            return None
        self.reached.append(site)
        rows = whole(rows, point)
        if site not in self.visitor.edited:
            self.visitor.visit(site, rows[: self.most_rows])
            return None
        edited = rows.clone()
        try:
            self.visitor.visit(site, edited[: self.most_rows])
        except MissedSiteError:  # the end of the step fails the requests that have edits
            self.reached.pop()
            return None
        # What no edit changed keeps its terms, so that a neighbour's edit never changes how a row rounds.
        is_changed, edited = (_own_piece(each, point).reshape(first.shape) for each in (edited != rows, edited))
        changed = [each.masked_fill(is_changed, 0) for each in terms]
        if not (point.is_summed and get_parallel().tp_rank):
            changed[0] = torch.where(is_changed, edited if point.scale == 1 else edited / point.scale, first)
        return changed


def whole(rows: Tensor, point: Point) -> Tensor:
    """From this rank's share."""
    if point.is_summed:
        rows = get_parallel().tp_group.all_reduce(rows.clone())
    elif point.num_pieces > 1:
        shares = shares_of(rows)
        rows = shares[:, :: shares.shape[1] // point.num_pieces].flatten(1)
    rows = rows[:, : rows.shape[1] - point.num_padding]
    return rows if point.scale == 1 else rows * point.scale


def shares_of(rows: Tensor) -> Tensor:
    """Every rank's, as `[rows, ranks, columns]`."""
    gathered: Tensor = get_parallel().tp_group.all_gather(rows.contiguous(), dim=-1)
    return gathered.reshape(len(rows), -1, rows.shape[1])


def _own_piece(rows: Tensor, point: Point) -> Tensor:
    parallel, rows = get_parallel(), F.pad(rows, (0, point.num_padding))
    return rows.chunk(point.num_pieces, dim=1)[parallel.tp_rank * point.num_pieces // parallel.tp_size]


def _holds_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def argument_named(module: nn.Module, name: str, otherwise: int) -> tuple[int, str]:
    names = list(inspect.signature(module.forward).parameters)
    return (names.index(name), name) if name in names else (otherwise, name)


def given_as(args: tuple[Any, ...], kwargs: dict[str, Any], argument: tuple[int, str]) -> Any:
    index, name = argument
    return args[index] if index < len(args) else kwargs.get(name)


def _giving(args: tuple[Any, ...], kwargs: dict[str, Any], argument: tuple[int, str], value: Any) -> tuple[Any, Any]:
    index, name = argument
    return ((*args[:index], value, *args[index + 1 :]), kwargs) if index < len(args) else (args, kwargs | {name: value})


def _before(module: nn.Module, is_wanted: Callable[[], bool], hook: Callable[[Any, Any], Any]) -> Undo:
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: hook(args, kwargs) if is_wanted() else None, with_kwargs=True
    ).remove


def _after(module: nn.Module, is_wanted: Callable[[], bool], hook: Callable[[tuple[Any, ...], Any], Any]) -> Undo:
    """`hook` gets the module's results and arguments. It may give what replaces the first result."""

    def on_output(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        results = output if isinstance(output, tuple) else (output,)
        if not is_wanted() or (first := hook(results, [*args, *kwargs.values()])) is None:
            return None
        return (first, *results[1:]) if isinstance(output, tuple) else first

    return module.register_forward_hook(on_output, with_kwargs=True).remove


def _hook_input(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    def hook(args: Any, kwargs: Any) -> Any:
        changed = change([given_as(args, kwargs, point.argument)])
        return changed and _giving(args, kwargs, point.argument, changed[0])

    return _before(point.module, is_wanted, hook)


def _hook_output(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    return _after(point.module, is_wanted, lambda results, _: (changed := change([results[0]])) and changed[0])


def _hook_heads(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    """Attention may rotate its queries and keys itself, and a fused kernel may have cached them already."""
    attention = point.module
    names = list(inspect.signature(attention.forward).parameters)

    def hook(args: Any, kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if (positions := given.pop("positions", None)) is not None:
            rotated = attention.rotary_emb(positions, given["q"], given["k"])
            given["q"], given["k"] = (each.to(attention.rope_output_dtype or each.dtype) for each in rotated)
        if changed := change([given[name := point.argument[1]]]):
            given[name] = changed[0]
            given["save_kv_cache"] = name != "q" or given.get("save_kv_cache", True)
        return (), given

    return _before(attention, is_wanted, hook)


def _change_stream(change: Change, rows: Any, residual: Any, arguments: Iterable[Any] = ()) -> Any:
    """Most blocks leave their last addition to the next norm. Gives what stands for `rows` from now on.

    A block with boundaries keeps the residual on the batch, and `rows` may still lack the sum over the ranks.
    """
    stream = next((each.residual_stream for each in arguments if isinstance(each, ForwardBatch)), None)
    if stream is not None:
        if stream.pending is not None and not stream.pending.update.is_plain_add:
            return rows
        rows, residual = stream.export(rows)
    terms = [each for each in (residual, rows) if isinstance(each, Tensor) and each.shape == rows.shape]
    for term, new in zip(terms, change(terms) or (), strict=False):
        term.copy_(new)
    return rows


def _hook_block_output(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    def hook(results: tuple[Any, ...], arguments: Any) -> Any:
        residual = results[1] if point.has_residual and len(results) > 1 else None
        return _change_stream(change, results[0], residual, arguments)

    return _after(point.module, is_wanted, hook)


def _hook_stream_input(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    def hook(args: Any, kwargs: Any) -> None:
        residual = given_as(args, kwargs, (1, "residual")) if point.has_residual else None
        _change_stream(change, given_as(args, kwargs, point.argument), residual)

    return _before(point.module, is_wanted, hook)


def _hook_boundary(point: Point, is_wanted: Callable[[], bool], change: Change) -> Undo:
    boundary, prepare = point.module, point.module.prepare

    def visit_and_prepare(rows: Any, batch: ForwardBatch, **options: Any) -> Any:
        return prepare(_change_stream(change, rows, None, [batch]) if is_wanted() else rows, batch, **options)

    boundary.prepare = visit_and_prepare
    return lambda: setattr(boundary, "prepare", prepare)


_HOOKS = {
    "input": _hook_input,
    "output": _hook_output,
    "heads": _hook_heads,
    "block output": _hook_block_output,
    "stream input": _hook_stream_input,
    "boundary": _hook_boundary,
}
