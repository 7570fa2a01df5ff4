"""Long RoPE has two sets of frequencies. transformers picks one for a whole batch, and we for each request."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from omni.kernels.interface import SequenceSpan
from omni.kernels.upload import upload
from omni.models.transformers.hooked import replace_forward


class LongRope:
    """A prompt longer than `short_context` gets the long set, as from transformers. Others may not outgrow it."""

    def __init__(self, body: nn.Module, short_context: int | None) -> None:
        self.varies, self._short_context = short_context is not None, short_context
        self._is_long: list[bool] = []  # for each row of the next run
        if self.varies:
            for module in body.modules():
                if hasattr(module, "rope_type"):
                    replace_forward(module, self._rotate)

    def expect(self, spans: Sequence[SequenceSpan]) -> None:
        if self._short_context is not None:
            self._is_long = [span.prompt_length > self._short_context for span in spans for _ in range(span.num_rows)]

    def _rotate(
        self, forward: Callable[..., Any], rows: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._short_context is None or not any(self._is_long):
            return forward(rows, position_ids, *args, **kwargs)
        # The module chooses by the largest position that it is given.
        short = forward(rows, position_ids.clamp(max=self._short_context - 1), *args, **kwargs)
        long = forward(rows, nn.functional.pad(position_ids, (0, 1), value=self._short_context), *args, **kwargs)
        is_long = upload(self._is_long, rows.device)[:, None]
        return tree_map(lambda shorter, longer: torch.where(is_long, longer[:, :-1], shorter), short, long)
