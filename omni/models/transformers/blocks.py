"""Finds a model's blocks, and each one's attention and MLP: by what they do, and by whether they add up."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omni.models.config import UnsupportedError
from omni.models.transformers.trace import Call, Traced, called_once

_TOLERANCE = 1e-3  # of the norm of what a branch adds, beside the stream's own rounding
_MOST_SKEW = 1e3  # between the scales of the stream and of a branch. Past it, the sum is really just one of the two


def find_blocks(model: PreTrainedModel, within: nn.Module | None = None) -> tuple[list[nn.Module], PreTrainedModel]:
    """The members of the largest list that a text runs through, and others like them; and the model that holds them."""
    searched = {each for each in (within or model).modules() if isinstance(each, nn.ModuleList) and len(each)}
    lists: dict[str, Any] = {name: each for name, each in model.named_modules() if each in searched}
    called: list[str] = []
    ran: set[nn.Module] = set()  # a block of cross-attention doesn't, and so is no layer
    with contextlib.ExitStack() as hooks:
        for name, each in lists.items():
            hooks.enter_context(each[0].register_forward_pre_hook(partial(lambda own, *_: called.append(own), name)))
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _: ran.add(own)))
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    if not called:
        raise UnsupportedError("its layers are not a list of blocks, so they can't be numbered")
    largest = max(called, key=lambda name: sum(map(torch.numel, lists[name].parameters())))
    holders = [each for path, each in model.named_modules() if largest.startswith(f"{path}.") or each is within]
    body = next((each for each in reversed(holders) if isinstance(each, PreTrainedModel)), None)
    if body is None:
        raise UnsupportedError("its blocks and its LM head are in one module, so they can't be run apart")
    kinds = set(map(type, lists[largest]))
    return [each for each in body.modules() if type(each) in kinds and each in ran], body


class Branch(NamedTuple):
    first: Call  # one module, or two bare products with an activation between them
    last: Call
    added: Call  # whose output goes into the stream: `last`, or a norm after it
    scale: float | None  # of that output. None if the block scales the stream too, so that nothing is plainly added
    is_last: bool = False  # whether the sum is the block's output


class Branches(NamedTuple):
    attention: Branch | None
    mlp: Branch | None
    are_sequential: bool  # whether the MLP's branch starts from the stream as attention's leaves it
    cross: Branch | None = None  # its attention to a source


def find_branches(block: Call, dtype: torch.dtype) -> Branches:
    """A module that mixes positions is attention, even a recurrent one. A branch that doesn't add up is None."""
    calls = [
        each for each in called_once(_steps_of(block, dtype)) if each.input is not None and each.output is not None
    ]
    mixers = [each for each in calls if each.has_matrix and each.mixes_positions and not each.reads_source]
    others = [each for each in calls if each.has_matrix and not each.mixes_positions]
    sums = _Sums(block, calls, torch.finfo(dtype).eps)
    stream = _rows(block.input)
    attention = sums.verified(mixers[0], mixers[0], [stream]) if len(mixers) == 1 else None
    if not others:
        return Branches(attention, None, False)
    first = others[0]
    last = others[1] if first.is_product and len(others) > 1 and others[1].is_product else first
    if not mixers and others[-1] is not last:  # one of them mixes positions unseen, and it might be taken for the MLP
        return Branches(None, None, False)
    if attention is not None and attention.scale is not None:
        middle = stream + attention.scale * _rows(attention.added.output)
        if mlp := sums.verified(first, last, [middle]):
            return Branches(attention, mlp, True)
    if len(mixers) == 1 and attention is None:  # they may run side by side, and be added at once
        added = sums.after_norms(mixers[0])[-1]
        if _rows(added.output).shape == stream.shape:
            mlp = sums.verified(first, last, [stream + _rows(added.output)])
            if mlp and mlp.scale == 1:
                return Branches(Branch(mixers[0], mixers[0], added, 1.0), mlp, False)
    earlier = [_rows(each.input) for each in calls[: calls.index(first) + 1]]
    cross = next((sums.verified(each, each, earlier) for each in calls if each.reads_source), None)
    return Branches(attention, sums.verified(first, last, [stream, *earlier]), False, cross)


def _steps_of(block: Call, dtype: torch.dtype) -> list[Call]:
    """Its calls. T5 wraps each branch, with its norm and its sum, in a module, and that gives way to its own calls."""

    def is_sum(call: Call) -> bool:
        parts = call.input, call.calls[-1].output if call.calls else None, call.output
        if not all(parts) or len({_rows(each).shape for each in parts}) > 1:
            return False
        stream, added, total = map(_rows, parts)
        return (stream + added).to(dtype).equal(total.to(dtype))

    return [each for call in block.calls for each in (call.calls if is_sum(call) else [call])]


class _Sums:
    def __init__(self, block: Call, calls: Sequence[Call], rounding: float) -> None:
        self._block = block
        self._calls = calls
        self._rounding = 4 * rounding

    def after_norms(self, last: Call) -> list[Call]:
        """The call, and each that then takes its output on with no matrix: a post-norm, or a dropout."""
        chain = [last]
        for call in self._calls[self._calls.index(last) + 1 :]:
            if not call.has_matrix and call.input is not None and call.input.equals(chain[-1].output):
                chain.append(call)
        return chain

    def verified(self, first: Call, last: Call, streams: Sequence[Tensor]) -> Branch | None:
        """If one of the streams, plus this branch, is a tensor that the block goes on with."""
        sums = [
            (added, stream, _rows(added.output), total)
            for added in reversed(self.after_norms(last))
            for stream in streams
            for total in self._later(added)
            if stream.shape == total.shape == _rows(added.output).shape
        ]
        for added, stream, rows, total in sums:
            if self._adds_up(stream, rows, total):
                return Branch(first, last, added, 1.0, total is _rows(self._block.output))
        for added, stream, rows, total in sums:
            change = (total - stream).double()
            scale = float((change * rows).sum() / rows.double().square().sum())
            if scale > 1 / _MOST_SKEW and self._adds_up(stream, scale * rows, total):
                return Branch(first, last, added, scale, total is _rows(self._block.output))
            terms = torch.stack([stream.flatten(), rows.flatten()], dim=1).double().cpu()
            kept, scale = torch.linalg.lstsq(terms, total.reshape(-1, 1).double().cpu()).solution.flatten().tolist()
            if 0 < kept / _MOST_SKEW < scale < kept * _MOST_SKEW and self._adds_up(kept * stream, scale * rows, total):
                return Branch(first, last, added, None)
        return None

    def _later(self, call: Call) -> Iterator[Tensor]:
        yield _rows(self._block.output)
        yield from (_rows(each.input) for each in self._calls[self._calls.index(call) + 1 :])

    def _adds_up(self, stream: Tensor, added: Tensor, total: Tensor) -> bool:
        error, size = (stream + added - total).norm(dim=1), added.norm(dim=1)
        allowed = (_TOLERANCE * size + self._rounding * total.norm(dim=1)).minimum(size / 2)
        return bool((error / allowed).median() <= 1)


def _rows(traced: Traced | None) -> Tensor:
    assert traced is not None
    return traced.rows
