"""The site "routed_experts": the experts that each block's router chose for a row, side by side."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni.kernels.callbacks import in_python
from omni.models.transformers.points import Visit
from omni.program.sites import NO_EXPERT


def chosen_experts(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`[rows, top_k]`, if this is a call of a module that follows transformers' `ExpertsInterface`."""
    if not hasattr(module, "is_transposed"):
        return None
    chosen: Tensor = args[1] if len(args) > 1 else kwargs["top_k_index"]
    return chosen


class RoutingPoint(NamedTuple):
    """As a `Point` that can only be read. It is one site, so that all blocks share one plane of the state cache."""

    experts: Sequence[nn.Module | None]  # of each block
    dtype: torch.dtype

    @property
    def module(self) -> nn.Module:
        return next(each for each in reversed(self.experts) if each is not None)

    @contextlib.contextmanager
    def hook(self, visit: Visit, num_rows: int, stream: Callable[[], Tensor]) -> Iterator[None]:
        chosen: list[Any] = [None] * len(self.experts)

        def note(block: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            chosen[block] = chosen_experts(module, args, kwargs)
            if module is self.module:
                visit(in_python(self._joined, *chosen))

        with contextlib.ExitStack() as hooks:
            for block, module in enumerate(self.experts):
                if module is not None:
                    hooks.enter_context(module.register_forward_pre_hook(partial(note, block), with_kwargs=True))
            yield

    def _joined(self, *chosen: Tensor | None) -> Tensor:
        absent = torch.full_like(next(each for each in chosen if each is not None), NO_EXPERT)
        return torch.cat([absent if each is None else each for each in chosen], dim=1).to(self.dtype)
