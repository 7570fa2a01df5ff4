"""Our CPU kernels for the recurrences that transformers lets a kernel replace.

They know where each sequence begins, as paged attention does. So the rest of such a module takes the whole batch for
one sequence, and its cache holds the whole pool of states.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from omni.kernels.callbacks import in_python
from omni.kernels.cpu import scans
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.models.config import UnsupportedError
from omni.models.live_weights import LiveWeights, Source

_CONVOLUTION, _MAMBA2 = "causal_conv1d_forward", "mamba2_scan_forward"
_DELTA_RULES = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"


class PackedScans:
    def __init__(self, live: LiveWeights) -> None:
        self._live = live
        self._spans: Sequence[SequenceSpan] = ()
        self._taps: dict[nn.Module, Tensor] = {}  # each convolution's weight, as `[length, channels]`

    def can_run(self, mixer: nn.Module, states: Sequence[tuple[bool, torch.Size]]) -> bool:
        """Each of its `states` comes as whether it is a convolution's, and its shape."""
        kernels, names = self._live.kernels, _functions_of(mixer).keys()

        def has_kernel(is_convolution: bool, shape: torch.Size) -> bool:
            if is_convolution:
                return _CONVOLUTION in names and shape[0] % scans.WIDTH_MULTIPLE == 0
            is_delta_rule = names >= set(_DELTA_RULES) and shape[-2] % scans.KEY_MULTIPLE == 0
            return (is_delta_rule or _MAMBA2 in names) and shape[-1] % scans.WIDTH_MULTIPLE == 0

        is_cpu_float32 = not kernels.is_accelerator and kernels.dtype is torch.float32
        return is_cpu_float32 and all(has_kernel(*each) for each in states)

    def forwards_for(self, mixer: nn.Module, paths: Mapping[nn.Module, str]) -> dict[nn.Module, Callable[..., Any]]:
        """What to put in place of the `forward` of each of its replaceable functions."""
        kernels: dict[str, Callable[..., Any]] = {_CONVOLUTION: self._convolve, _MAMBA2: self._mamba2_scan}
        kernels |= dict.fromkeys(_DELTA_RULES, self._delta_rule)
        for module in mixer.modules():
            if isinstance(module, nn.Conv1d):
                source = Source(f"{paths[module]}.weight", module.weight, lambda weight: weight[:, 0].T.contiguous())
                self._taps[module] = self._live.tensor(source)
        replaced = ((function, kernels[name]) for name, function in _functions_of(mixer).items() if name in kernels)
        return {function: MethodType(partial(_without_first, kernel), function) for function, kernel in replaced}

    def expect(self, batch: PagedBatch) -> None:
        self._spans = batch.spans

    def begin(self, batch: PagedBatch) -> None:
        self._sequences = scans.Sequences(batch.query_starts, in_python(self._states, len(batch.query_starts) - 1))

    def _states(self, count: int) -> Tensor:
        return torch.tensor([span.recurrent_index for span in self._spans] + [0] * (count - len(self._spans)))

    def _convolve(
        self,
        convolution: nn.Conv1d,
        channels: Tensor,
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        if dilation != 1:
            raise UnsupportedError("its convolution is dilated")
        pool, rows = cache.get_conv_state(layer_idx, state_idx=state_idx), channels[0].T.contiguous()
        out = scans.convolution(self._sequences, pool, rows, self._taps[convolution])
        out = out if convolution.bias is None else out.add_(convolution.bias)
        return (out if activation is None else ACT2FN[activation](out)).T[None]

    def _delta_rule(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if options.get("use_qk_l2norm_in_kernel"):
            query, key = (each * torch.rsqrt(each.square().sum(dim=-1, keepdim=True) + 1e-6) for each in (query, key))
        pool = options["initial_state"]
        inputs = query * query.shape[-1] ** -0.5, key, value, options["g"].exp(), options["beta"]
        return scans.delta_rule(self._sequences, pool, *(each[0].contiguous() for each in inputs))[None], pool

    def _mamba2_scan(
        self, mixer: Any, rows: Tensor, writes: Tensor, reads: Tensor, steps: Tensor, cache: Any, **_: Any
    ) -> Tensor:
        pool = cache.get_recurrent_state(mixer.layer_idx)
        steps = nn.functional.softplus(steps + mixer.dt_bias).clamp(*mixer.time_step_limit)
        heads = rows.unflatten(2, pool.shape[1:3])
        writes, reads = (each.unflatten(2, (-1, pool.shape[-1])) for each in (writes, reads))
        inputs = heads * steps[..., None], writes, reads, torch.exp(-mixer.A_log.exp() * steps)
        out = scans.state_space(self._sequences, pool, *(each[0].contiguous() for each in inputs))
        return out[None].add_(heads * mixer.D[:, None]).flatten(2)


def _functions_of(mixer: nn.Module) -> dict[str, Any]:
    """A mixer has its own copy of every replaceable function, as a module whose `forward` is a method."""
    return {each.kernel_layer_name: each for each in getattr(mixer, "_kernel_funcs", {}).values()}


def _without_first(function: Callable[..., Any], _: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
