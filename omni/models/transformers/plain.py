"""The "plain" implementation: transformers' own forward pass, span by span, with one of its caches for each request."""

import contextlib
import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from omni.kernels.differentiable import Context
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.config import UnsupportedError
from omni.models.interface import MediaBatch, Visitor, coordinates_of
from omni.models.transformers.hooked import GenericDecoder, HookedModel, site_hook
from omni.program.computation import InputRows
from omni.program.executor import EarlyExit
from omni.program.sites import layer_site


class PlainCaches:
    """`RecurrentStates` that are whatever the model returns."""

    def __init__(self) -> None:
        self.bytes_per_request = self.bytes_per_token = 0
        self.by_index: dict[int, Any] = {}

    def allocate(self, count: int) -> None:
        self.by_index = {}

    def copy(self, source: int | None, target: int) -> None:
        self.by_index[target] = None if source is None else copy.deepcopy(self.by_index[source])


class PlainDecoder(GenericDecoder):
    def __init__(self, model: HookedModel, max_positions: int) -> None:
        super().__init__(model, max_positions)
        if model.cache_name is None:
            raise UnsupportedError("it has no cache")
        self._cache_name = model.cache_name
        self.recurrent = caches = PlainCaches()
        # Any other cache is whole only once the model returns it, so the model can't be left early.
        self._is_updated_in_place = type(self._cache_after(1)) is DynamicCache
        # Pages only count its positions here, so that the scheduler keeps the caches within the same budget.
        shorter, longer = (_size_of(self._cache_after(length), set()) for length in (4, 8))
        self.kv_bytes_per_token = caches.bytes_per_token = max(0, longer - shorter) // 4
        caches.bytes_per_request = max(0, shorter - 4 * caches.bytes_per_token)

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        final = inputs.new_zeros(len(inputs), self.final_size)
        for span in batch.spans:
            with contextlib.suppress(EarlyExit), self._model.live.narrowed_to(span.rows):
                self._run_span(span, inputs, batch, visitor, final)
        return final

    def rerun(
        self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context, **options: Any
    ) -> Tensor:
        if isinstance(batch, MediaBatch) and batch.cross:
            options |= _cross_attention(batch.cross[0], batch.spans[0], batch.positions, inputs.dtype)
        return super().rerun(inputs, batch, visitor, first_layer, context, **options)

    def _run_span(self, span: SequenceSpan, inputs: Tensor, batch: PagedBatch, visitor: Visitor, final: Tensor) -> None:
        rows, caches, visit = span.rows, self.recurrent.by_index, site_hook(visitor, batch, span.offset)
        if self._is_updated_in_place and caches[span.recurrent_index] is None:
            caches[span.recurrent_index] = DynamicCache(config=self._model.model.config)
        # Whoever shares the step, or its deeper caches would skip positions. The first block's cache counts them.
        last_site = layer_site(max(1, span.last_layer)) if self._is_updated_in_place else None

        def visit_to_own_depth(site: str, states: Tensor) -> Tensor:
            with contextlib.suppress(EarlyExit):
                states = visit(site, states)
            if site == last_site:
                raise EarlyExit
            return states

        assert batch.token_ids is not None
        self._model.long_rope.expect([span])
        options = {"use_cache": True, self._cache_name: caches[span.recurrent_index]}
        if isinstance(batch, MediaBatch) and span.offset in batch.cross:
            options |= _cross_attention(batch.cross[span.offset], span, batch.positions[rows], inputs.dtype)
        final[rows], output = self._model.run(
            batch.token_ids[rows],
            inputs[rows],
            coordinates_of(batch)[..., rows],
            visit_to_own_depth,
            visitor.sites,
            **options,
        )
        caches[span.recurrent_index] = getattr(output, self._cache_name)

    def _cache_after(self, length: int) -> Any:
        positions = torch.arange(length, device=self._model.model.device)
        _, output = self._model.run(positions, self.embed(positions), positions, use_cache=True)
        if (cache := getattr(output, self._cache_name, None)) is None:
            raise UnsupportedError("it returns no cache")
        return cache


@dataclass
class _History:
    token_ids: Tensor
    inputs: Tensor
    edited: dict[str, Tensor] = field(default_factory=dict)  # by site: a steer applies to a position only once


class UncachedDecoder(GenericDecoder):
    """For a model whose cache can't be carried from step to step, or that has none.

    Each span computes its whole sequence again, so a token's time grows with the context.
    """

    def __init__(self, model: HookedModel, max_positions: int) -> None:
        super().__init__(model, max_positions)
        self.recurrent = PlainCaches()
        self.kv_bytes_per_token = self.recurrent.bytes_per_token = 2 * self.hidden_size * model.model.dtype.itemsize

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        assert batch.token_ids is not None
        final, histories = inputs.new_zeros(len(inputs), self.final_size), self.recurrent.by_index
        for span in batch.spans:
            history = histories[span.recurrent_index] or _History(batch.token_ids[:0], inputs[:0])
            history.token_ids = torch.cat([history.token_ids, batch.token_ids[span.rows]])
            history.inputs = torch.cat([history.inputs, inputs[span.rows]])
            histories[span.recurrent_index] = history
            with contextlib.suppress(EarlyExit), self._model.live.narrowed_to([span.offset] * len(history.inputs)):
                final[span.rows] = self._run(span, history, batch, visitor)
        return final

    def _run(self, span: SequenceSpan, history: _History, batch: PagedBatch, visitor: Visitor) -> Tensor:
        first, visit = span.first_position, site_hook(visitor, batch, span.offset)

        def visit_new_rows(site: str, rows: Tensor) -> Tensor:
            rows = torch.cat([history.edited.get(site, rows)[:first], visit(site, rows[first:])])
            if site in visitor.edited or site in history.edited:
                history.edited[site] = rows.clone()
            if site == layer_site(span.last_layer):
                raise EarlyExit
            return rows

        self._model.long_rope.expect([span._replace(num_rows=len(history.inputs))])
        positions = torch.arange(len(history.inputs), device=history.inputs.device)
        sites = {*history.edited, *visitor.sites}
        final, _ = self._model.run(
            history.token_ids, history.inputs.clone(), positions, visit_new_rows, sites, use_cache=False
        )
        return final[first:]


def _cross_attention(media: InputRows, span: SequenceSpan, positions: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The states go in with the first span, and the model's cache keeps their keys and values."""
    assert media.cross is not None
    states = torch.from_numpy(media.cross.states).to(positions.device, dtype) if span.first_position == 0 else None
    mask = torch.from_numpy(media.cross.visible).to(positions.device) * (positions >= media.positions[0])[:, None, None]
    return {"cross_attention_states": states, "cross_attention_mask": mask[None]}


def _size_of(value: Any, seen: set[int]) -> int:
    """The bytes of all the tensors that an object holds."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_size_of(member, seen) for member in value)
