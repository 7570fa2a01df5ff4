"""Picks one token a row, for a batch whose rows all have their own options. The host never waits for the device."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from omni.kernels.masks import apply_bitmask, full_bitmask
from omni.options.sampling import GREEDY_BELOW
from omni.program.computation import NO_TOKEN, Computation, ComputationTable
from omni.runner.cutoffs import sampling_weights
from omni.runner.torch_device import TorchDevice
from scheduling.plan import Plan
from scheduling.table import indices_of, ranges

Mask = Callable[[Tensor, Tensor], None]

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_MAX_MISSING = 64  # tokens that are counted one by one: the most that a step can accept


class SampledRows(NamedTuple):
    """One element for each row that samples: a span's last known token, and then each of its guesses.

    A draft changes no output. Every row draws the token that it would have drawn in a step of its own, since the noise
    depends only on the seed and the position, and a guess stands if it is that token.
    """

    computations: np.ndarray
    options: np.ndarray  # of `SAMPLING_DTYPE`
    lengths: np.ndarray  # the tokens so far
    serials: np.ndarray
    running_indices: np.ndarray
    depths: np.ndarray  # how many guesses it has seen, its own token among them
    token_ids: Tensor | None = None  # that each row reads, if any row is a guess

    @classmethod
    def of_step(
        cls, plan: Plan, table: ComputationTable, token_ids: Tensor, device: TorchDevice
    ) -> tuple[Self, np.ndarray]:
        """Also gives their places in the batch, which reads these `token_ids`."""
        batch, chosen = plan.batch, plan.batch.samples.nonzero()[0]
        ends, num_guesses = (batch.offsets + batch.num_rows)[chosen], batch.num_guesses[chosen]
        slots, lengths = batch.slots[chosen], batch.end_positions[chosen] - num_guesses
        places = batch.serials[chosen], plan.running_indices[chosen]
        sampled = cls(table.members[slots], table.sampling.take(slots), lengths, *places, 0 * lengths)
        if not np.count_nonzero(num_guesses):
            return sampled, ends - 1
        counts = 1 + num_guesses
        rows, depths = ranges(ends - counts, counts), ranges(0 * counts, counts)
        sampled, read = sampled.take(np.arange(len(counts)).repeat(counts)), device.take(token_ids, rows).long()
        return sampled._replace(lengths=sampled.lengths + depths, depths=depths, token_ids=read), rows

    def take(self, indices: np.ndarray) -> Self:
        """Without `token_ids`."""
        return type(self)(*(column[indices] for column in self[:-1]))

    def verified(self, sampled: np.ndarray, read: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows' tokens stand, and how many guesses each span had right. `read` is `token_ids` on the host."""
        is_first = self.depths == 0
        num_wrong = np.cumsum(~is_first & (read != np.roll(sampled, 1)))
        stands = num_wrong == num_wrong[np.arange(len(read)) - self.depths]
        return stands, np.add.reduceat(stands, is_first.nonzero()[0], dtype=np.int64) - 1


class Sampler:
    def __init__(self, max_num_seqs: int, vocab_size: int, device: TorchDevice, mask: Mask = apply_bitmask) -> None:
        self._apply_mask = mask
        self._device = device
        self._penalties = Penalties(max_num_seqs, vocab_size, device)

    def sample(self, logits: Tensor, sampled: SampledRows, errors: dict[str, str]) -> Tensor:
        """Makes `logits` the processed ones, in the rows that want those.

        A fault that concerns one request goes in `errors`, under its id.
        """
        if len(adjusted := sampled.options["is_adjusted"].nonzero()[0]):
            index = self._device.upload(adjusted)
            logits.index_copy_(0, index, self._penalties.applied_to(logits[index], sampled, adjusted))
        self._mask(logits, sampled, errors)
        token_ids = self.choose(logits, sampled)
        if len(certain := adjusted[sampled.depths[adjusted] == 0]):
            self._penalties.count(token_ids[self._device.upload(certain)], sampled.take(certain))
        return token_ids

    def _mask(self, logits: Tensor, sampled: SampledRows, errors: dict[str, str]) -> None:
        is_masked = sampled.options["is_masked"]
        if not is_masked.any():
            return
        bitmask, firsts = full_bitmask(*logits.shape), indices_of(sampled.depths == 0)
        # Grammars and bans run on the host, so this is the one place where a step waits for guesses.
        read = sampled.token_ids.tolist() if sampled.token_ids is not None and sampled.depths[is_masked].any() else []
        for first, stop in pairwise([*firsts, len(logits)]):
            request, guesses = sampled.computations[first], read[first + 1 : stop]
            try:
                if request.constraint is not None:
                    request.constraint.fill(bitmask, first, guesses)
            except RuntimeError as error:
                errors[request.request_id] = f"the guide failed: {error}"
            if request.bans is not None:
                for depth, row in enumerate(bitmask[first:stop]):
                    request.bans.narrow(row, request.token_ids, guesses[:depth])
        self._apply_mask(logits, self._device.upload(bitmask))
        for row, (request, depth) in enumerate(zip(sampled.computations, sampled.depths.tolist(), strict=True)):
            if request.rules is not None:
                request.rules.apply(logits[row], [*request.token_ids, *read[row + 1 - depth : row + 1]])

    def choose(self, logits: Tensor, rows: SampledRows) -> Tensor:
        """By temperature and cutoffs alone."""
        drawn = (rows.options["temperature"] >= GREEDY_BELOW).nonzero()[0]
        at_once = self._device.rows_at_once(logits.shape[1])  # a draw makes several copies of its logits
        if len(drawn) == len(logits) <= at_once:
            return self._draw(logits, rows)
        # On a CPU, numpy does this with SIMD, and is about ten times faster than torch.
        token_ids = torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
        for start in range(0, len(drawn), at_once):
            index = self._device.upload(part := drawn[start : start + at_once])
            token_ids.index_copy_(0, index, self._draw(own := logits[index], rows.take(part)))
            if rows.options["wants_processed"][part].any():
                logits.index_copy_(0, index, own)
        return token_ids

    def _draw(self, logits: Tensor, rows: SampledRows) -> Tensor:
        """The Gumbel-max trick, in two rounds: a group of tokens, then a token in it.

        Unlike a search of the cumulative distribution, it is almost never swayed by the rounding that differs
        between batch shapes. Two rounds need only twice the vocabulary's square root in random numbers.
        """
        num_rows, vocab_size = logits.shape
        weights = sampling_weights(logits, rows.options, self._device)
        side = math.isqrt(vocab_size - 1) + 1
        groups = torch.nn.functional.pad(weights, (0, side * side - vocab_size)).view(num_rows, side, side)
        noise = self._device.upload(_exponential_noise(rows, 2 * side))
        group = (groups.sum(dim=2) / noise[:, :side]).argmax(dim=1)
        members = groups.gather(1, group[:, None, None].expand(-1, 1, side)).squeeze(1)
        return (group * side + (members / noise[:, side:]).argmax(dim=1)).clamp_(max=vocab_size - 1)


def needs_only_argmax(options: np.ndarray) -> bool:
    reads_others = options["is_adjusted"] | options["is_masked"] | options["wants_logprobs"]
    return not np.count_nonzero(reads_others | (options["temperature"] >= GREEDY_BELOW))


def _exponential_noise(rows: SampledRows, width: int) -> np.ndarray:
    """A function of each request's seed and length alone, so neither batching nor preemption can change it."""
    keys = _mix(_mix(rows.options["seed"]) + rows.lengths.astype(np.uint64))
    uniform = ((_mix(keys[:, None] + np.arange(width, dtype=np.uint64)) >> np.uint64(12)) + 0.5) / 2**52
    noise: np.ndarray = -np.log(uniform)
    return noise.astype(np.float32)


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output at these counters."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


class Penalties:
    """Penalties and logit biases, from counts that stay on the device, so that no step reads a request's context.

    Each running request that has any gets a row of both tables. Methods take only such requests.
    """

    def __init__(self, max_num_seqs: int, vocab_size: int, device: TorchDevice) -> None:
        self._device = device
        # 0 for a token that the request has not seen, and otherwise 1 more than the times that it was generated.
        self._counts = torch.empty(max_num_seqs, vocab_size, dtype=torch.int32, device=device.location)
        self._biases = torch.empty(max_num_seqs, vocab_size, dtype=torch.float32, device=device.location)
        # Whose each row is, and how many of that request's tokens it has counted.
        self._serials = np.zeros(max_num_seqs, np.int64)
        self._lengths = np.zeros(max_num_seqs, np.int64)

    def applied_to(self, logits: Tensor, sampled: SampledRows, chosen: np.ndarray) -> Tensor:
        """`logits` are those of the `chosen` rows."""
        rows, depths, upload = sampled.take(chosen), sampled.depths[chosen], self._device.upload
        self._catch_up(rows.take((depths == 0).nonzero()[0]))
        table_rows, options = upload(rows.running_indices), rows.options
        counts = self._counts[table_rows]
        for back in range(depths.max()):  # a guess's row also counts the guesses up to its own
            assert sampled.token_ids is not None
            own = (depths > back).nonzero()[0]
            _count(counts, upload(own), sampled.token_ids[upload(chosen[own] - back)])
        repetition, presence, frequency = upload(np.stack([options[name] for name in _PENALTIES])[..., None])
        if (options["repetition_penalty"] != 1).any():
            logits = torch.where(counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        if options["presence_penalty"].any() or options["frequency_penalty"].any():
            logits = logits - (counts > 1) * (presence + frequency * (counts - 1))
        return logits + self._biases[table_rows]

    def count(self, token_ids: Tensor, rows: SampledRows) -> None:
        """Take the token that each request has just sampled. Those after accepted guesses wait for its next step."""
        _count(self._counts, self._device.upload(rows.running_indices), token_ids)
        self._lengths[rows.running_indices] += 1

    def _catch_up(self, rows: SampledRows) -> None:
        indices = rows.running_indices
        missing = rows.lengths - self._lengths[indices]
        for index in indices_of((self._serials[indices] != rows.serials) | (missing < 0) | (missing > _MAX_MISSING)):
            self._fill(int(indices[index]), rows.computations[index])
            self._serials[indices[index]], self._lengths[indices[index]] = rows.serials[index], rows.lengths[index]
        while len(behind := (self._lengths[indices] < rows.lengths).nonzero()[0]):
            pairs = zip(rows.computations[behind], self._lengths[indices[behind]].tolist(), strict=True)
            self.count(self._device.indices([request.token_ids[at] for request, at in pairs]), rows.take(behind))

    def _fill(self, row: int, request: Computation) -> None:
        """When a request starts to sample, and again after a preemption."""
        token_ids, bias = np.array(request.token_ids), request.sampling.logit_bias
        counts, biases = (np.zeros(self._counts.shape[1], dtype) for dtype in (np.int32, np.float32))
        generated = token_ids[request.num_prompt_tokens :]
        counts[token_ids[token_ids != NO_TOKEN]] = 1
        np.add.at(counts, generated[generated != NO_TOKEN], 1)
        with np.errstate(over="ignore"):  # a bias too low for float32 bans its token
            biases[list(bias)] = list(bias.values())
        self._counts[row].copy_(self._device.upload(counts))
        self._biases[row].copy_(self._device.upload(biases))


def _count(counts: Tensor, rows: Tensor, token_ids: Tensor) -> None:
    """One more of a token in each of these rows."""
    places, flat = rows * counts.shape[1] + token_ids, counts.view(-1)
    flat.index_copy_(0, places, flat[places].clamp(min=1) + 1)
