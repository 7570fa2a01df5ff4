"""One of transformers' encoders over packed rows: a few prompts in a line, which a mask keeps apart."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni.kernels.differentiable import Context
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.interface import Visitor, encoder_positions, token_types_of
from omni.models.transformers.hooked import HookedModel, SiteHook, site_hook
from omni.program.executor import EarlyExit
from omni.program.sites import Reruns, SiteTable

# Products run at nearly full rate on this many rows. With more, the masked pairs of rows cost more than they save.
PACK_ROWS = {"cpu": 256, "cuda": 2048}
_MASK = "attention_mask"


class PackedEncoder:
    graph_safe = False
    recurrent = None
    kv_bytes_per_token = 0

    def __init__(self, model: HookedModel, max_positions: int, first_position: int) -> None:
        self.num_layers, self.hidden_size, self.final_size = model.num_layers, model.hidden_size, model.final_size
        self.vocab_size: int = model.body.config.vocab_size
        self.max_positions, self.embed = max_positions, model.embed
        self.sites = SiteTable()
        self.reruns: Reruns | None = None
        self.pack_rows = 0  # until packing has passed its check, each prompt runs alone
        self._model, self._first_position = model, first_position
        self._takes_types = "token_type_ids" in inspect.signature(model.body.forward).parameters
        self._is_visible: Tensor | None = None  # `[rows, rows]`, while several prompts run
        self._masks: dict[int, tuple[Any, Tensor]] = {}  # by the id of the model's own
        for block in model.blocks:
            block.register_forward_pre_hook(partial(self._keep_apart, _place_of_mask(block)), with_kwargs=True)

    def allocate_cache(self, num_blocks: int) -> None:
        """There is none."""

    def expect(self, batch: PagedBatch) -> None:
        """It is never replayed."""

    def forward(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor) -> Tensor:
        finals, early_exit = [], None
        for spans in _packs(batch.spans, self.pack_rows):
            try:
                finals.append(self._run(inputs, batch, spans, site_hook(visitor, batch, spans[0].offset), visitor))
            except EarlyExit as reached:  # the other packs have still to get there
                early_exit = reached
        if early_exit is not None:
            raise early_exit
        return torch.cat(finals)

    def rerun(self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context) -> Tensor:
        hook = self._model.skipping_to(first_layer, site_hook(visitor, batch))
        return self._run(inputs, batch, batch.spans, hook, visitor)

    def final_norm(self, rows: Tensor) -> Tensor:
        raise TypeError("an encoder has no lens")

    def logits(self, final: Tensor) -> Tensor:
        raise TypeError("an encoder predicts no tokens")

    greedy_logits = logits

    def _run(
        self, inputs: Tensor, batch: PagedBatch, spans: Sequence[SequenceSpan], hook: SiteHook, visitor: Visitor
    ) -> Tensor:
        assert batch.token_ids is not None
        rows = slice(spans[0].offset, spans[-1].rows.stop)
        positions = encoder_positions(batch, self._first_position)
        types = token_types_of(spans, inputs.device) if self._takes_types else None
        owners = (batch.positions[rows] == 0).cumsum(0)
        self._is_visible, self._masks = owners[:, None] == owners if len(spans) > 1 else None, {}
        options = {} if types is None else {"token_type_ids": types[None]}
        if self._first_position:  # or transformers would take a padding token for the start of another prompt
            options[_MASK] = torch.ones_like(owners)[None]
        with self._model.live.narrowed_to(rows):
            given = batch.token_ids[rows], inputs[rows], positions[rows]
            return self._model.run(*given, hook, visitor.sites, **options)[0]

    def _keep_apart(self, place: int | None, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's own mask stays in force. A window or a bias goes by distance, which packing doesn't change."""
        if self._is_visible is None or place is None:
            return None
        own = args[place] if place < len(args) else kwargs.get(_MASK)
        if id(own) not in self._masks:
            self._masks[id(own)] = own, _narrowed(own, self._is_visible, self._model.body.dtype)
        mask = self._masks[id(own)][1]
        return (
            ((*args[:place], mask, *args[place + 1 :]), kwargs) if place < len(args) else (args, kwargs | {_MASK: mask})
        )


def _place_of_mask(block: nn.Module) -> int | None:
    names = list(inspect.signature(block.forward).parameters)
    return names.index(_MASK) if _MASK in names else None


def _narrowed(mask: Tensor | None, is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask is either added to the scores, or has ones for the pairs that count."""
    mask = torch.zeros(1, 1, 1, 1, dtype=dtype, device=is_visible.device) if mask is None else mask
    return mask * is_visible if mask.max() > 0 else mask.where(is_visible, torch.finfo(mask.dtype).min)


def _packs(spans: Sequence[SequenceSpan], most_rows: int) -> Iterator[Sequence[SequenceSpan]]:
    first = 0
    for index, span in enumerate(spans):
        if index > first and span.rows.stop - spans[first].offset > most_rows:
            yield spans[first:index]
            first = index
    yield spans[first:]
