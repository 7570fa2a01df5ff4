"""Pages for a model's attention calls, by transformers' `AttentionInterface`. A trial run shows what each asks for."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from omni.kernels import differentiable
from omni.kernels.callbacks import in_python
from omni.kernels.cpu.pages import MAX_HEAD_DIM
from omni.kernels.gathered import GatheredAttention, GatheredSpec, Locality
from omni.kernels.interface import AttentionSpec, Kernels, KVCache, PagedBatch
from omni.models.config import UnsupportedError
from omni.models.interface import MediaBatch
from omni.runtime.scopes import setting

_APPLIED_ARGUMENTS = {"scaling", "sliding_window", "softcap", "is_causal", "s_aux"}
_RELATIVE_BIAS = "position_bias"  # T5's, which is applied if one of its modules says how it is made
# These have no bearing on the result of attention.
_HARMLESS_ARGUMENTS = {
    *("dropout", "position_ids", "use_cache", "logits_to_keep", "deterministic"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
_TRITON_HEAD_DIM = 256  # the widest that a GPU's fused kernel takes
_OWN_MASK = "it applies its attention mask itself, not through the AttentionInterface"


class _LocalityMask(Locality):
    """What a model gets in place of its mask."""

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 cuts its mask to the rows whose logits are wanted, and here those are all."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and not part.start and part.stop is part.step is None for part in parts):
            raise UnsupportedError(_OWN_MASK)
        return self


def _locality_of(
    mask_function: Callable[..., Tensor],
    q_length: int,
    config: PreTrainedConfig,
    local_size: int | None = None,
    **_: Any,
) -> Locality | None:
    """Stands in for a mask. It is asked about positions that no trial run would reach, if it can answer."""
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    locality = _LocalityMask(chunk=local_size) if is_chunked else _LocalityMask(window=local_size)
    size = local_size or 1 << 14

    def holds_at(positions: Tensor) -> bool:
        queries, keys, zero = positions[:, None], positions[None], torch.tensor(0)
        expected = (keys <= queries) & (keys >= locality.first_visible(queries))
        return mask_function(zero, zero, queries, keys).cpu().equal(expected)

    with contextlib.suppress(IndexError):  # it looks each position up, to find images
        if not holds_at(torch.tensor([0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size, 2 * size + 1])):
            return None
    return locality if holds_at(torch.arange(q_length)) else None


_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
_SERVING, _TRIAL = "omni", "omni_trial"
for _name in (_SERVING, _TRIAL):
    AttentionInterface.register(_name, lambda *args, **kwargs: (_attend.get()(*args, **kwargs), None))
AttentionMaskInterface.register(_TRIAL, _locality_of)  # while serving there is none, so no time goes into masks


@dataclass
class PagedCall:
    spec: GatheredSpec
    fused: AttentionSpec | None  # the same, if the device's own kernel can compute it
    owner: int  # the call whose pages it reads: an earlier one, if the two share their keys and values
    pages: KVCache | None = None

    @property
    def kv_width(self) -> int:
        value_dim = self.fused.head_dim if self.fused else self.spec.value_dim
        return self.spec.num_kv_heads * (self.spec.key_dim + value_dim)

    def with_locality(self, locality: Locality) -> Self:
        fused = self.fused and replace(self.fused, window=locality.window)
        return replace(self, spec=self.spec._replace(locality=locality), fused=fused)


class PagedAttention:
    def __init__(self, config: PreTrainedConfig, kernels: Kernels, bidirectional: Collection[nn.Module] = ()) -> None:
        """In the `bidirectional` modules, a picture's rows see one another."""
        self._bidirectional = bidirectional
        self._config = config
        self._kernels = kernels
        self.calls: list[PagedCall] = []
        self.specs: dict[nn.Module, GatheredSpec] = {}

    @property
    def is_fused(self) -> bool:
        return all(call.fused for call in self.calls)

    @property
    def bytes_per_token(self) -> int:
        width = sum(call.kv_width for index, call in enumerate(self.calls) if call.owner == index)
        return width * self._kernels.kv_dtype.itemsize

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Around one run of the model. Configs name what attention does in too many ways to be read instead."""
        owners: dict[tuple[Tensor, Tensor, bool], int] = {}  # a tensor is hashed by its identity

        def note(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **rest: Any
        ) -> Tensor:
            bias = self._bias_of(module) if rest.get(_RELATIVE_BIAS) is not None else None
            rest = {name: each for name, each in rest.items() if not (bias and name == _RELATIVE_BIAS)}
            _check_causal(module, query, key, rest)
            spec = spec_of(module, query, key, value, attention_mask, rest)._replace(bias=bias)
            self.specs[module], fused = spec, _fused(spec, self._kernels)
            owner = owners.setdefault((key, value, fused is None), len(self.calls))
            self.calls.append(PagedCall(spec, fused, owner))
            return query.new_zeros(1, query.shape[2], spec.num_heads, spec.value_dim)

        self._config._attn_implementation = _TRIAL
        try:
            with setting(_attend, note):
                yield
        except (TypeError, AttributeError) as error:
            if _LocalityMask.__name__ not in str(error):
                raise
            raise UnsupportedError(_OWN_MASK) from error
        self._config._attn_implementation = _SERVING

    def allocate(self, num_blocks: int) -> None:
        self.calls = [replace(call, pages=None) for call in self.calls]  # free the old pages first
        for call in self.calls:
            call.pages = self.calls[call.owner].pages or (
                self._kernels.allocate_cache(num_blocks, call.fused)
                if call.fused
                else GatheredAttention.allocate_cache(
                    num_blocks, call.spec, self._kernels.device, self._kernels.kv_dtype
                )
            )

    def expect(self, batch: PagedBatch) -> None:
        self._gathered = GatheredAttention(batch)

    def serving(self, batch: PagedBatch) -> contextlib.AbstractContextManager[None]:
        """Around one run of the model, on this batch."""
        calls, gathered, dtype = iter(self.calls), self._gathered, self._kernels.dtype
        runs = batch.bidirectional if isinstance(batch, MediaBatch) else ()

        def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            call = next(calls)  # each tensor is [1, heads, rows, head_dim]
            assert call.pages is not None
            output = self.attend(call, batch, self._gather, query, key, value)
            for rows in runs if module in self._bidirectional else ():  # again, now that their keys are in the pages
                read = partial(self._kernels.read_cache if call.fused else gathered.read_cache, call.pages)
                output[rows] = gathered.both_ways(query[0].to(dtype), rows, read, call.spec)
            return output[None]

        return setting(_attend, attend)

    def attend(
        self,
        call: PagedCall,
        batch: PagedBatch,
        gather: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        """Write the keys and values, and give `[rows, heads, width]`. `gather` does that if no kernel can."""
        assert call.pages is not None
        dtype = self._kernels.dtype
        if call.fused is None:
            return in_python(gather, query[0].to(dtype), key[0], value[0], call.pages, call.spec)
        value = _padded(value, call.fused.head_dim)
        qkv = torch.cat([heads.transpose(1, 2) for heads in (query, key, value)], dim=2).to(dtype)
        output = self._kernels.attention(qkv.reshape(qkv.shape[1], -1), call.pages, batch, call.fused, None)
        return output.view(len(output), call.spec.num_heads, -1)[..., : call.spec.value_dim]

    def rerunning(self, batch: PagedBatch, context: differentiable.Context) -> contextlib.AbstractContextManager[None]:
        """As `serving`, under autograd and with no pages."""
        runs = batch.bidirectional if isinstance(batch, MediaBatch) else ()

        def attend(module: nn.Module, *args: Any, **_: Any) -> Tensor:
            heads = [each[0].transpose(0, 1).to(self._kernels.dtype) for each in args[:3]]
            own_runs = runs if module in self._bidirectional else ()
            return differentiable.attention(heads, batch.spans, self.specs[module], context, own_runs)[None]

        return setting(_attend, attend)

    def _gather(self, *arguments: Any) -> Tensor:
        return self._gathered(*arguments)

    def _bias_of(self, module: Any) -> Callable[[int], Tensor] | None:
        """A module that has none of its own is given that of the block before."""
        if getattr(module, "has_relative_attention_bias", False):
            return lambda count: module.compute_bias(1, count, past_seen_tokens=count - 1)[0, :, 0].flip(1)
        return self.calls[-1].spec.bias if self.calls else None


def _check_causal(module: nn.Module, query: Tensor, key: Tensor, arguments: dict[str, Any]) -> None:
    if arguments.get("is_causal") is False or getattr(module, "is_causal", None) is False:
        raise UnsupportedError("its attention is not causal")
    if key.shape[2] != query.shape[2]:
        raise UnsupportedError("its attention has other keys than one for each position")


def spec_of(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
) -> GatheredSpec:
    given = {name for name, value in arguments.items() if value is not None}
    if unknown := sorted(given - _APPLIED_ARGUMENTS - _HARMLESS_ARGUMENTS):
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}, which paged attention doesn't apply")
    # The plain forward pass obeys the mask. Some models omit the sliding_window argument.
    if not isinstance(mask, Locality):
        raise UnsupportedError("it builds its own attention mask, which paged attention doesn't apply")
    num_heads, key_dim = query.shape[1], query.shape[3]
    scale = arguments.get("scaling") or key_dim**-0.5
    softcap, sinks = arguments.get("softcap"), arguments.get("s_aux")
    return GatheredSpec(num_heads, key.shape[1], key_dim, value.shape[3], scale, mask, softcap, sinks)


def _fused(spec: GatheredSpec, kernels: Kernels) -> AttentionSpec | None:
    """A CPU's kernel takes more kinds, since only it gives a row the same bits in any batch."""
    if kernels.is_accelerator:
        fits = spec.sinks is None and spec.key_dim == spec.value_dim <= _TRITON_HEAD_DIM
    else:
        fits = spec.value_dim <= spec.key_dim <= MAX_HEAD_DIM
    if spec.locality.chunk or spec.bias or not fits:
        return None
    sizes = spec.num_heads, spec.num_kv_heads, spec.key_dim
    return AttentionSpec(*sizes, spec.scale, spec.locality.window, spec.softcap, spec.sinks)


def _padded(values: Tensor, width: int) -> Tensor:
    if values.shape[-1] == width:
        return values
    return torch.cat([values, values.new_empty(*values.shape[:-1], width - values.shape[-1]).fill_(0)], dim=-1)
