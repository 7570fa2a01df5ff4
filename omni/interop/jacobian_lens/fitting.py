"""The mean Jacobian of the last block's output by earlier blocks' outputs, from a server's gradients."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omni.client.base import Prompt
from omni.client.chunks import check_not_filtered
from omni.client.client import Client
from omni.errors import UnavailableError
from omni.program.program import Program
from omni.program.tracing import Sites
from scheduling.capture import Capture

_METRIC = "metric"


def mean_jacobians(
    client: Client, prompts: Iterable[Prompt], blocks: Sequence[int], max_length: int, num_skipped: int
) -> tuple[dict[int, np.ndarray], int]:
    """Each block's matrix, and how many prompts were long enough to count. Each weighs the same."""
    width = client.info().hidden_size
    layers = [block + 1 for block in blocks]
    totals = np.zeros((len(layers), width, width))
    requests = (
        request
        for token_ids in _long_enough(client, prompts, max_length, num_skipped)
        for request in _requests_for_rows(token_ids, range(num_skipped, len(token_ids) - 1), layers, width)
    )
    weights_ids, num_results = set(), 0
    for num_results, result in enumerate(client.map(requests, max_tokens=0), start=1):
        check_not_filtered([result])
        weights_ids.add(result.weights_id)
        if len(weights_ids) > 1:
            raise UnavailableError("the server's weights changed during the fit: fit the lens again")
        totals[:, (num_results - 1) % width] += [result.gradients[layer][0] for layer in layers]
    if not (num_prompts := num_results // width):
        raise ValueError(
            f"no prompt has the {num_skipped + 2} tokens that a fit needs: give longer ones, or skip fewer"
        )
    return dict(zip(blocks, (totals / num_prompts).astype(np.float32), strict=True)), num_prompts


def _long_enough(client: Client, prompts: Iterable[Prompt], max_length: int, num_skipped: int) -> Iterator[list[int]]:
    for index, prompt in enumerate(prompts):
        token_ids = client.tokenize(prompt)[:max_length]
        if len(token_ids) >= num_skipped + 2:
            yield token_ids
        else:
            message = f"prompt {index} is left out: it has {len(token_ids)} tokens, and needs {num_skipped + 2}"
            warnings.warn(message, stacklevel=1)


def _requests_for_rows(
    token_ids: list[int], positions: range, layers: list[int], width: int
) -> Iterator[dict[str, Any]]:
    """Row i is the gradient of column i's sum over the positions, averaged over the same positions."""
    capture = Capture(layers, positions, pool="mean", gradient_of=_METRIC)
    for column in range(width):
        yield {"prompt": token_ids, "program": _last_blocks_column(column, width, positions), "capture": capture}


def _last_blocks_column(column: int, width: int, positions: range) -> Program:
    def metric(sites: Sites) -> None:
        # Programs that differ only in a constant run as one, and slices of different columns wouldn't.
        sites[_METRIC] = sites[-1] @ np.eye(1, width, column, np.float32).T

    return Program(metric, positions)
