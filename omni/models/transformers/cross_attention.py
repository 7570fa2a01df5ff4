"""Pages for a decoder's attention to its source. A block's own attention lends them: a page is one half's only."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni.kernels.gathered import GatheredAttention, Locality
from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.models.config import UnsupportedError
from omni.models.transformers.attention import PagedAttention, PagedCall, spec_of
from omni.models.transformers.points import diverting_attention, uses_attention_interface

_Attend = Callable[..., Tensor]  # from a module and its queries, keys and values


class CrossAttention:
    def __init__(self, own: PagedAttention) -> None:
        self._own = own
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
        batch = PagedBatch.of([SequenceSpan(0, num_rows, 0)], table[None])
        gathered = GatheredAttention(batch)

        def write(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            call = self._paged(module).with_locality(Locality(window=1))  # the least that a write can come with
            no_queries = query.new_zeros(1, query.shape[1], num_rows, query.shape[3])
            return self._own.attend(call, batch, gathered, no_queries, key, value)[None, :1]

        return self._attending(write)

    def reading(
        self, source_lengths: Sequence[int], tables: Tensor, spare_block: int
    ) -> contextlib.AbstractContextManager[None]:
        """Each row has its own source's length and table, and attends as that source's last position would."""
        batch = PagedBatch.of([SequenceSpan(length - 1, 1, row) for row, length in enumerate(source_lengths)], tables)
        batch = replace(batch, slots=torch.full_like(batch.slots, spare_block * BLOCK_SIZE))  # it has no key to add
        gathered = GatheredAttention(batch)

        def read(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            nothing = (each.new_zeros(1, each.shape[1], query.shape[2], each.shape[3]) for each in (key, value))
            return self._own.attend(self._paged(module), batch, gathered, query, *nothing)[None]

        return self._attending(read)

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
        if spec[:4] != lender.spec[:4]:
            raise UnsupportedError(
                "its cross-attention has other heads than its own attention, so they can't share pages"
            )
        fused = lender.fused and replace(lender.fused, scale=spec.scale, window=None, softcap=spec.softcap, sinks=None)
        self._calls[module] = PagedCall(spec, fused, lender.owner)
        return query.new_zeros(1, query.shape[2], spec.num_heads, spec.value_dim), None

    def _attending(self, attend: _Attend) -> contextlib.AbstractContextManager[None]:
        return _diverting(self._calls, lambda _, module, *args, **__: (attend(module, *args[:3]), None))


@contextlib.contextmanager
def _diverting(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as diversions:
        for module in modules:
            diversions.enter_context(diverting_attention(module, wrapper))
        yield
