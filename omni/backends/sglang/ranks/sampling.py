"""What the ranks do to a step's logits just before SGLang draws from them: bans, and processed logprobs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni.backends.sglang.ranks.step import Span
from omni.backends.sglang.relay_messages import LEAST_LOGIT
from omni.options.sampling import GREEDY_BELOW, SAMPLING_DTYPE
from omni.runner.cutoffs import sampling_weights
from omni.runner.torch_device import TorchDevice


def apply_bans(logits: Tensor, spans: Sequence[Span], device: TorchDevice) -> None:
    for row, span in zip(logits, spans, strict=False):
        if (bans := span.request.computation.bans) is not None:
            is_allowed = np.unpackbits(bans.bitmask_at(span.stop).view(np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(device.upload(is_allowed) == 0, LEAST_LOGIT)


def process(logits: Tensor, reported: Tensor, spans: Sequence[Span], device: TorchDevice) -> None:
    """SGLang doesn't report what its cut-offs leave. So a request that wants to know leaves them to us.

    `reported` are the logits that logprobs come from, which are the model's own until now.
    """
    rows = np.flatnonzero([span.request.computation.sampling.wants_processed for span in spans])
    if not len(rows):
        return
    options = np.array([spans[row].request.computation.sampling_record for row in rows.tolist()], SAMPLING_DTYPE)
    own = device.take(logits, rows)
    own.masked_fill_(own <= LEAST_LOGIT / 2, -torch.inf)
    if len(drawn := np.flatnonzero(options["temperature"] >= GREEDY_BELOW)):
        sampling_weights(narrowed := device.take(own, drawn), options[drawn], device)
        device.put(own, drawn, narrowed)
    device.put(reported, rows, own)
    device.put(logits, rows, own.clamp(min=LEAST_LOGIT))
