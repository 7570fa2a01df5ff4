"""Speculative decoding: what guesses a request's next tokens, for the model to verify in one step."""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.errors import LaunchError
from omni.models.interface import Model
from omni.models.tuned.eagle import Eagle3
from omni.program.computation import Computation
from omni.program.sites import layer_site
from omni.program.store import Store
from omni.runner.inputs import paged_inputs
from omni.runner.torch_device import TorchDevice
from scheduling.plan import Plan, Plane
from scheduling.table import ranges

_NGRAM_GUESSES = 11  # with the known token, two tiles of a CPU's product
_EAGLE_GUESSES = 3  # the depth that speculators trains to by default


class Drafter(Protocol):
    """A source of guesses. A wrong one costs time, and never changes a result."""

    max_guesses: int
    kv_bytes_per_token: int
    planes: Sequence[Plane]  # of the model, of which each step must keep every row

    def allocate_cache(self, num_blocks: int) -> None:
        """Its pages, if it has any, have the same block ids as the model's."""

    def observe(self, plan: Plan, computations: np.ndarray, ends: np.ndarray, store: Store) -> np.ndarray:
        """After a step whose spans turned out to end at `ends`: how many guesses each may have next time."""

    def guess(self, plan: Plan, computations: np.ndarray, indices: np.ndarray) -> Tensor:
        """Before a step: the guessed token ids of these spans, back to back, on the device."""


# A step takes about as long to read the weights as to compute this many rows.
_ROWS_PER_READING = {"cpu": 10, "cuda": 128}
_MEMORY = 0.85  # what is left of older evidence after each new piece
_PRIOR_WEIGHT = 2.0
_OVERHEAD = 0.1  # what making a guess costs, as a share of a step


class Payoff:
    """How many guesses are worth their rows, from how often a request's have been right and how full the batch is."""

    def __init__(self, max_num_seqs: int, device: torch.device, prior: float) -> None:
        self._right, self._tried = np.zeros((2, max_num_seqs))
        self._serials = np.full(max_num_seqs, -1)
        self._reading = _ROWS_PER_READING.get(device.type, 1)
        self._prior = prior

    def note(self, plan: Plan, num_right: np.ndarray, num_wrong: np.ndarray) -> np.ndarray:
        """Each span's chance that a guess is right. Evidence fades even without news, so that it tries again."""
        rows, serials = plan.running_indices, plan.batch.serials
        kept = np.where(num_right + num_wrong > 0, _MEMORY, _MEMORY**0.25) * (self._serials[rows] == serials)
        self._serials[rows] = serials
        self._right[rows] = right = self._right[rows] * kept + num_right
        self._tried[rows] = tried = self._tried[rows] * kept + num_right + num_wrong
        return np.asarray((right + self._prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT))

    def num_worthwhile(self, chances: np.ndarray) -> np.ndarray:
        """The kth guess counts only if all k are right, and must save more than its row costs."""
        cost = min(0.99, len(chances) / (len(chances) + self._reading) + _OVERHEAD)
        return np.asarray(np.log(cost) / np.log(chances.clip(1e-6, 0.999))).astype(np.int64)


_MATCH_LENGTHS = (2, 3, 6)  # the longest that occurs is followed
_WINDOW = 16_384  # tokens that are searched, so that a long context doesn't slow everyone's steps


class _History:
    """One request's tokens as bytes, which `rfind` searches at the speed of C."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.guesses: list[int] = []

    def extend(self, token_ids: list[int], count: int) -> None:
        self.data += array("i", token_ids[len(self.data) // 4 :]).tobytes()
        data, source = self.data, 0
        for size in (4 * length for length in _MATCH_LENGTHS):
            end = source * 4 or len(data) - 4
            if (found := data.rfind(data[-size:], max(0, len(data) - 4 * _WINDOW), end)) < 0 or found % 4:
                break
            source = (found + size) // 4
        following = token_ids[source : source + count] if source else []
        self.guesses = [max(0, each) for each in islice(cycle(following), count)]  # a short loop is taken to go on


class NgramDrafter:
    """Guesses that a request goes on as it did the last time that its latest tokens occurred."""

    planes: Sequence[Plane] = ()
    kv_bytes_per_token = 0

    def __init__(self, max_guesses: int, max_num_seqs: int, device: TorchDevice) -> None:
        self.max_guesses = max_guesses or _NGRAM_GUESSES
        self._device = device
        self._payoff = Payoff(max_num_seqs, device.location, prior=0.4)
        self._histories: WeakKeyDictionary[Computation, _History] = WeakKeyDictionary()

    def allocate_cache(self, num_blocks: int) -> None:
        """It has no pages."""

    def observe(self, plan: Plan, computations: np.ndarray, ends: np.ndarray, store: Store) -> np.ndarray:
        num_right, num_wrong, available = np.zeros((3, len(ends)), np.int64)
        for index, request in enumerate(computations):
            if len(request.token_ids) == request.num_prompt_tokens:
                continue
            history = self._histories.get(request) or self._histories.setdefault(request, _History())
            # Even guesses that weren't offered are scored, since that is free.
            for guess, token_id in zip(history.guesses, request.token_ids[len(history.data) // 4 :], strict=False):
                (num_right if guess == token_id else num_wrong)[index] += 1
            history.extend(request.token_ids, self.max_guesses)
            available[index] = len(history.guesses)
        return np.minimum(available, self._payoff.num_worthwhile(self._payoff.note(plan, num_right, num_wrong)))

    def guess(self, plan: Plan, computations: np.ndarray, indices: np.ndarray) -> Tensor:
        guesses: list[int] = []
        for index in indices.tolist():
            guesses += self._histories[computations[index]].guesses[: plan.batch.num_guesses[index]]
        return self._device.indices(guesses)


class EagleDrafter:
    """An EAGLE-3 draft. Its row for a position reads the model's layers and the next token, and predicts one more."""

    def __init__(self, checkpoint: Checkpoint, model: Model, max_guesses: int, max_num_seqs: int) -> None:
        self._draft = draft = Eagle3(checkpoint, model)
        kernels = model.weights.kernels
        self.max_guesses = max_guesses or _EAGLE_GUESSES
        self.planes: Sequence[Plane] = [(layer_site(layer), 0) for layer in draft.target_layers]
        self.kv_bytes_per_token = draft.kv_bytes_per_token
        self._device = TorchDevice(kernels.device)
        self.allocate_cache = draft.allocate_cache
        # The output of each running request's latest row.
        self._states = torch.zeros(max_num_seqs, draft.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._payoff = Payoff(max_num_seqs, kernels.device, prior=0.55)

    def observe(self, plan: Plan, computations: np.ndarray, ends: np.ndarray, store: Store) -> np.ndarray:
        batch, device = plan.batch, self._device
        accepted = ends - batch.end_positions + batch.num_guesses
        chances = self._payoff.note(plan, accepted, accepted < batch.num_guesses)
        offers = np.minimum(self._payoff.num_worthwhile(chances), self.max_guesses) * batch.samples
        next_ids, counts = [], np.zeros_like(ends)
        for index, request in enumerate(computations):
            if request.last_layer is None:  # else the step may have ended below the draft's layers
                next_ids += (own := request.token_ids[batch.first_positions[index] + 1 : ends[index] + 1])
                counts[index] = len(own)
        if len(seen := counts.nonzero()[0]):
            firsts, counts, wanted = batch.first_positions[seen], counts[seen], offers[seen] > 0
            positions, tables = ranges(firsts, counts), plan.block_tables[seen]
            token_ids, paged = paged_inputs(device, np.array(next_ids), positions, counts, tables)
            layers = store.read(self.planes, ranges(batch.offsets[seen], counts))
            last_rows = device.upload(counts.cumsum()[wanted] - 1)
            states = self._draft.forward(token_ids, self._draft.fuse(layers), paged, last_rows)
            self._states.index_copy_(0, device.upload(plan.running_indices[seen[wanted]]), states)
        return np.asarray(offers)

    def guess(self, plan: Plan, computations: np.ndarray, indices: np.ndarray) -> Tensor:
        """Each guess after the first takes a row of the draft, in a slot that the model's step has reserved."""
        batch, device, tables = plan.batch, self._device, plan.block_tables[indices]
        counts, firsts = batch.num_guesses[indices], batch.first_positions[indices]
        states = self._states[device.upload(plan.running_indices[indices])]
        guesses = states.new_zeros(len(indices), int(counts.max()), dtype=torch.int64)
        active = np.arange(len(indices))
        for depth in range(guesses.shape[1]):
            token_ids = self._draft.likeliest(states)
            guesses[:, depth].index_copy_(0, device.upload(active), token_ids)
            if len(going_on := (counts[active] > depth + 1).nonzero()[0]):
                active, kept = active[going_on], device.upload(going_on)
                _, paged = paged_inputs(device, active, firsts[active] + depth, np.ones_like(active), tables[active])
                states = self._draft.forward(token_ids[kept], states[kept], paged)
        return guesses.flatten()[device.upload(ranges(np.arange(len(indices)) * guesses.shape[1], counts))]


def load_drafter(config: ServerConfig, model: Model, max_num_seqs: int) -> Drafter:
    if not model.has_head:
        raise LaunchError(f"--draft guesses tokens, and {config.model} predicts none")
    if model.decoder.recurrent is not None:
        why = 'runs as "plain", whose cache' if model.implementation == "plain" else "has a recurrent state, which"
        raise LaunchError(f"--draft can't be used: {config.model} {why} can't be rolled back past a wrong guess")
    if config.draft == "ngram":
        return NgramDrafter(config.draft_tokens, max_num_seqs, TorchDevice(model.weights.kernels.device))
    if model.encoder is not None:
        raise LaunchError(f"--draft takes only ngram for an encoder-decoder, such as {config.model}")
    checkpoint = Checkpoint.open(str(config.draft))
    if (kind := checkpoint.config.get("speculators_model_type")) != "eagle3":
        what = "is not in speculators' format: convert it with `speculators convert`" if kind is None else f"is {kind}"
        raise LaunchError(f"--draft takes ngram or a draft of the kind eagle3, and {config.draft} {what}")
    return EagleDrafter(checkpoint, model, config.draft_tokens, max_num_seqs)
