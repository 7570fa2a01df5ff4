"""One trial run of a model, as what went into and came out of each module of each block."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni.models.transformers.hooked import HookedModel
from omni.models.transformers.mixers import TRIAL_ROWS
from omni.models.transformers.points import diverting_attention, input_of, uses_attention_interface, with_input
from omni.models.transformers.routing import chosen_experts

TRIAL_SOURCE_LENGTH = 19  # of an encoder-decoder: it crosses a page, and no trial has as many rows
_MIXING = 1e-3  # of a row's norm: a change that other rows must have caused


class Traced(NamedTuple):
    """A tensor that has one row a position."""

    rows: Tensor  # a float32 copy
    axis: int

    @classmethod
    def of(cls, value: Any) -> "Traced | None":
        tensor = value[0] if isinstance(value, tuple | list) and value else value
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.shape.count(TRIAL_ROWS) != 1:
            return None
        axis = tensor.shape.index(TRIAL_ROWS)
        return cls(tensor.movedim(axis, 0).reshape(TRIAL_ROWS, -1).to(torch.float32, copy=True), axis)

    def equals(self, other: "Traced | None") -> bool:
        return other is not None and self.rows.equal(other.rows)


@dataclass(eq=False)
class Call:
    module: nn.Module
    input: Traced | None
    output: Traced | None = None
    calls: list["Call"] = field(default_factory=list)  # those that it made
    disturbed: Traced | None = None  # for a block's own modules: the output, had every other input row been different
    chosen: Tensor | None = None  # `[rows, top_k]`, that a module of experts was given
    returned_ids: list[Tensor] = field(default_factory=list)  # such as a router's choices
    attention: tuple[Tensor, Tensor, Tensor, Tensor | None] | None = None  # queries, keys, values and weights

    @property
    def has_matrix(self) -> bool:
        weights = (getattr(each, "weight", None) for each in self.module.modules())
        return any(isinstance(each, Tensor) and each.ndim > 1 for each in (*weights, *self.module.parameters()))

    @property
    def is_product(self) -> bool:
        return self.has_matrix and not self.calls and hasattr(self.module, "weight")

    @property
    def reads_source(self) -> bool:
        return any(
            call.attention and call.attention[1].shape[2] == TRIAL_SOURCE_LENGTH for call in self.with_descendants()
        )

    @property
    def mixes_positions(self) -> bool:
        # Attention on an earlier block's keys reads no other row of its own input.
        if any(call.attention is not None for call in self.with_descendants()):
            return True
        if self.output is None or self.disturbed is None:
            return False
        change = (self.output.rows - self.disturbed.rows)[1::2].norm(dim=1)
        return bool((change / self.output.rows[1::2].norm(dim=1)).median() > _MIXING)

    def descendants(self) -> list["Call"]:
        return [each for call in self.calls for each in call.with_descendants()]

    def with_descendants(self) -> list["Call"]:
        return [self, *self.descendants()]


def trace(model: HookedModel, on_block: Callable[[Call], None]) -> list[Call]:
    """Gives each block's call to `on_block`, and then lets go of its tensors. Returns the calls outside the blocks."""
    running, is_aside = [Call(model.body, None)], False

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal is_aside
        if is_aside:
            return
        call = Call(module, Traced.of(tensor := input_of(args, kwargs)))
        if (chosen := chosen_experts(module, args, kwargs)) is not None and chosen.shape[:-1] == (TRIAL_ROWS,):
            call.chosen = chosen
        if call.input is not None and running[-1].module in model.blocks and call.has_matrix:
            own_args, own_kwargs = with_input(args, kwargs, _disturbed(tensor, call.input.axis))
            is_aside = True  # before the real call, so that whatever the module keeps is from that one
            call.disturbed, is_aside = Traced.of(module(*own_args, **own_kwargs)), False
        running.append(call)

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        if not is_aside:
            call = running.pop()
            call.output = Traced.of(output)
            tensors = (each for each in output if isinstance(each, Tensor)) if isinstance(output, tuple) else ()
            call.returned_ids = [each for each in tensors if each.dtype is torch.int64]
            (on_block if module in model.blocks else running[-1].calls.append)(call)

    def attend(function: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = function(module, *args, **kwargs)
        if not is_aside and len(args) >= 3:
            running[-1].attention = args[0], args[1], args[2], output[1]
        return output

    with contextlib.ExitStack() as hooks:
        for module in model.body.modules():
            if module is not model.body:
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            if uses_attention_interface(module):
                hooks.enter_context(diverting_attention(module, attend))
        run_trial(model)
    return running[0].descendants()


def _disturbed(tensor: Tensor, axis: int) -> Tensor:
    """Every other row has its columns rotated. A change of sign or scale would be lost in a product or a norm."""
    changed = tensor.clone()
    rows = changed.movedim(axis, 0)[::2]
    rows.copy_(rows.roll(1, dims=-1))
    return changed


def run_trial(model: HookedModel) -> None:
    positions = torch.arange(TRIAL_ROWS, device=model.model.device)
    token_ids = positions + len(model.model.get_input_embeddings().get_parameter("weight")) // 8  # past special ones
    model.run(token_ids, model.embed(token_ids), positions, use_cache=False)


def called_once(calls: Sequence[Call]) -> list[Call]:
    counts = Counter(call.module for call in calls)
    return [call for call in calls if counts[call.module] == 1]
