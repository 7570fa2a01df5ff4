"""The log-probabilities that requests ask for, from rows of logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni.runner.torch_device import TorchDevice
from scheduling.batch import Logprobs


def ranks_of(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Of one token in each row: 1, plus the number of tokens that are more likely."""
    return 1 + (logits > logits.gather(1, token_ids[:, None])).sum(dim=1, dtype=torch.int32)


class Scores:
    """For each row: one given token, the top few, and any listed ids. Rows may differ in both."""

    def __init__(self, logits: Tensor, top_counts: Sequence[int], listed_ids: Sequence[Sequence[int]]) -> None:
        """Takes what it needs from `logits` now, so the sampler may then overwrite them."""
        self._distribution: Tensor | None = torch.log_softmax(logits, dim=1)
        self._top_counts = [min(count, logits.shape[1]) for count in top_counts]
        self._listed_ids = listed_ids

    def select(self, token_ids: Tensor, device: TorchDevice) -> list[Tensor]:
        """Tensors to download, for `entries`."""
        distribution, self._distribution = self._distribution, None  # as wide as the vocabulary: don't keep it
        assert distribution is not None
        listed = np.zeros((len(self._listed_ids), max(map(len, self._listed_ids))), np.int64)
        for row, wanted in enumerate(self._listed_ids):
            listed[row, : len(wanted)] = wanted
        columns = [token_ids[:, None], self._top_ids(distribution, device)]
        ids = torch.cat([*columns, device.upload(listed)] if listed.size else columns, dim=1)
        return [ids, distribution.gather(1, ids)]

    def _top_ids(self, distribution: Tensor, device: TorchDevice) -> Tensor:
        """Each row by its own count, since torch breaks ties by the count too."""
        counts = np.array(self._top_counts)
        top_ids = distribution.new_zeros(len(counts), counts.max(), dtype=torch.int64)
        for count in set(self._top_counts) - {0}:
            rows = np.flatnonzero(counts == count)
            own = distribution if len(rows) == len(counts) else device.take(distribution, rows)
            device.put(top_ids[:, :count], rows, own.topk(count, dim=1).indices)
        return top_ids

    def entries(self, ids: np.ndarray, values: np.ndarray) -> list[Logprobs]:
        """Each begins with the given token."""
        first_listed = 1 + max(self._top_counts)
        entries = []
        for row, (top_count, listed) in enumerate(zip(self._top_counts, self._listed_ids, strict=True)):
            entry: Logprobs = {}
            for columns in (slice(1 + top_count), slice(first_listed, first_listed + len(listed))):
                entry.update(zip(ids[row, columns].tolist(), values[row, columns].tolist(), strict=True))
            entries.append(entry)
        return entries
