"""Pages for a decoder's attention to its source. A block's own attention lends them: a page is one half's only.

If cross-attention has several times as many KV heads, they lie in as many *folds*, each with its own run of pages.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni.kernels.callbacks import recorded_batch
from omni.kernels.gathered import GatheredAttention, Locality
from omni.kernels.interface import BLOCK_SIZE, Kernels, PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.transformers.attention import PagedAttention, PagedCall, spec_of
from omni.models.transformers.points import diverting_attention, uses_attention_interface

_Attend = Callable[..., Tensor]  # from a module and its queries, keys and values


class CrossAttention:
    def __init__(self, own: PagedAttention, kernels: Kernels, folds: int) -> None:
        self._own, self._kernels, self._folds = own, kernels, folds
        self.queries: list[Tensor] = []  # `[heads, rows, width]` of each block, in the latest `reading`
        self._calls: dict[nn.Module, PagedCall] = {}

    def find(self, decoder: nn.Module, run: Callable[[], object]) -> None:
        """By a trial `run`, whose source has another length than its rows."""
        modules = [each for each in decoder.modules() if uses_attention_interface(each)]
        with _diverting(modules, self._note), self._own.trial():
            run()
        if not self._calls or len(self._calls) != len(self._own.calls):
            raise UnsupportedError("its blocks don't each attend twice through transformers' AttentionInterface")

    def writing(self, num_rows: int, table: Tensor) -> contextlib.AbstractContextManager[None]:
        """Around a run of the decoder that makes the keys and values of a source, and whose result is of no use."""
        spans = [SequenceSpan(0, num_rows, fold * num_rows) for fold in range(self._folds)]
        batch = PagedBatch.of(spans, self._folded_tables(table[None], [num_rows]))
        gathered = GatheredAttention(batch)

        def write(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            call = self._paged(module).with_locality(Locality(window=1))  # the least that a write can come with
            no_queries = query.new_zeros(1, call.spec.num_heads, self._folds * num_rows, query.shape[3])
            self._own.attend(call, batch, gathered, no_queries, self._folded(key), self._folded(value))
            return query.new_zeros(1, 1, query.shape[1], value.shape[3])

        return self._attending(write)

    def expect(self, source_lengths: Sequence[int], tables: Tensor, spare_block: int) -> None:
        """Each row has its own source's length and table, and attends as that source's last position would."""
        spans = [SequenceSpan(length - 1, 1, row) for row, length in enumerate([*source_lengths] * self._folds)]
        batch = PagedBatch.of(spans, self._folded_tables(tables, source_lengths))
        no_slots = torch.full_like(batch.slots, spare_block * BLOCK_SIZE)  # it has no key to add
        self._batch = replace(batch, slots=no_slots)

    def reading(self, table_width: int) -> contextlib.AbstractContextManager[None]:
        """Around a run of the decoder on the rows that it expects."""
        batch, gathered = recorded_batch(lambda: self._batch, table_width), GatheredAttention(self._batch)
        self.queries = []

        def read(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            call, folded = self._paged(module), self._folded(query)
            self.queries.append(query[0])
            heads = 1, call.spec.num_kv_heads, folded.shape[2]
            nothing = (each.new_empty(*heads, each.shape[3]).fill_(0) for each in (key, value))
            output = self._own.attend(call, batch, gathered, folded, *nothing)
            return output.unflatten(0, (self._folds, -1)).transpose(0, 1).flatten(1, 2)[None]

        return self._attending(read)

    def scaled_keys(self, block: int, num_rows: int, table: Tensor) -> Tensor:
        """`[heads, rows, width]` of a source that has one fold, times the scale of their scores."""
        call = self._paged(list(self._calls)[block])
        assert call.pages is not None and call.fused is not None
        slots = PagedBatch.of([SequenceSpan(0, num_rows, 0)], table[None]).slots.long()
        return self._kernels.read_cache(call.pages, slots).keys.float() * call.spec.scale

    def _folded(self, heads: Tensor) -> Tensor:
        """From `[1, heads, rows, width]`, with the rows of each fold after those of the one before."""
        return heads.unflatten(1, (self._folds, -1)).transpose(1, 2).flatten(2, 3)

    def _folded_tables(self, tables: Tensor, source_lengths: Sequence[int]) -> Tensor:
        num_pages = upload([[-(-length // BLOCK_SIZE)] for length in source_lengths], tables.device)
        return torch.cat([tables_from(tables, fold * num_pages) for fold in range(self._folds)])

    def _paged(self, module: nn.Module) -> PagedCall:
        call = self._calls[module]
        return replace(call, pages=self._own.calls[call.owner].pages)

    def _note(self, attend: Callable[..., Any], module: nn.Module, *args: Any, **rest: Any) -> Any:
        query, key, value = args[:3]
        if key.shape[2] == query.shape[2]:
            return attend(module, *args, **rest)
        if (bias := rest.pop("position_bias", None)) is not None and bias.any():
            raise UnsupportedError("its cross-attention has a bias")
        spec, lender = spec_of(module, query, key, value, Locality(), rest), self._own.calls[-1]
        spec = spec._replace(num_heads=spec.num_heads // self._folds, num_kv_heads=spec.num_kv_heads // self._folds)
        if spec[1:4] != lender.spec[1:4] or key.shape[1] % self._folds:
            raise UnsupportedError(
                "its cross-attention has other heads than its own attention, so they can't share pages"
            )
        own: Any = {"num_heads": spec.num_heads, "scale": spec.scale, "softcap": spec.softcap}
        fused = lender.fused and replace(lender.fused, window=None, sinks=None, **own)
        self._calls[module] = PagedCall(spec, fused, lender.owner)
        return query.new_zeros(1, query.shape[2], query.shape[1], spec.value_dim), None

    def _attending(self, attend: _Attend) -> contextlib.AbstractContextManager[None]:
        return _diverting(self._calls, lambda _, module, *args, **__: (attend(module, *args[:3]), None))


def tables_from(tables: Tensor, first_pages: Tensor) -> Tensor:
    """Each table without its first pages, whose number is in a column of `first_pages`."""
    width = tables.shape[1]
    return tables.gather(1, (first_pages + torch.arange(width, device=tables.device)).clamp(max=width - 1))


@contextlib.contextmanager
def _diverting(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as diversions:
        for module in modules:
            diversions.enter_context(diverting_attention(module, wrapper))
        yield
