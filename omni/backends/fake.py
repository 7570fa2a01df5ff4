"""The whole server with no weights, no download and no torch, for other programs' tests."""

import math
import random
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from omni.backends.interface import BackendContext
from omni.backends.step_loop import Runner, StepLoop
from omni.config import MB
from omni.options.sampling import Sampling
from omni.program.computation import Computation, ComputationTable
from omni.program.device import HOST
from omni.program.readout import Readout
from omni.program.sites import layer_site, residual_sites
from omni.program.store import StateCache, readouts_of
from omni.tokenizer import Pair
from omni.transport.info import Info
from omni.transport.messages import Options
from scheduling.batch import Logprobs, StepResult
from scheduling.core.running import SchedulerConfig
from scheduling.plan import Plan

VOCAB_SIZE = sys.maxunicode + 1
NUM_LAYERS = 4
HIDDEN_SIZE = 32
_ALPHABET = range(32, 127)  # what it writes: printable ASCII
_RANK_LOGITS = -0.25 * np.arange(len(_ALPHABET))
_RANK_LOGPROBS: list[float] = (_RANK_LOGITS - np.log(np.exp(_RANK_LOGITS).sum())).tolist()
_OTHER_LOGPROB = -40.0  # so small that all other characters together add nothing to the total
_FREQUENCIES = np.arange(1, (NUM_LAYERS + 2) * HIDDEN_SIZE + 1).reshape(NUM_LAYERS + 2, 1, HIDDEN_SIZE)
_WEIGHTS_ID = "fake" * 8
_BLOCK_SIZE = 16
_STATE_BLOCK_BYTES = _BLOCK_SIZE * HIDDEN_SIZE * 4


def _character(token_id: int) -> str:
    return "\ufffd" if 0xD800 <= token_id < 0xE000 else chr(token_id)  # a surrogate is no character


class _Decoder:
    push = staticmethod(_character)

    def flush(self) -> str:
        return ""


class CharacterTokenizer:
    """One token a character: its code point."""

    eos_token_ids: frozenset[int] = frozenset()
    has_text = True
    template_source = ""
    response_template: dict[str, Any] | None = None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(map(ord, text))

    def encode_pair(self, first: str, second: str, add_special_tokens: bool) -> Pair:
        return Pair(self.encode(first + second, False), [0] * len(first) + [1] * len(second), [0] * len(first + second))

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return "".join(map(_character, token_ids))

    def decoder(self, skip_special_tokens: bool, begins_text: bool = False) -> _Decoder:
        return _Decoder()

    def token_bytes(self, token_id: int) -> bytes:
        return _character(token_id).encode()

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> str:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return turns + "assistant: " if template_options["add_generation_prompt"] else turns


class FakeRunner(Runner):
    """A model whose every output is a hash of the tokens so far. The hashes live in a real paged cache.

    It computes in `collect`, where every input token is known. Two in three of its guesses are right.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._cache = [0] * (config.num_blocks * _BLOCK_SIZE)
        self._state_cache = StateCache(HOST, config.num_state_blocks * _BLOCK_SIZE, HIDDEN_SIZE, np.float32)
        self.computations = ComputationTable()

    def check(self, options: Options, readout: Readout) -> None:
        if options.tools and options.guide is not None:
            raise ValueError("tools need a real model, and this server runs the fake backend")
        for name in ("steer", "guide", "prompt_embeds"):
            if getattr(options, name) is not None:
                raise ValueError(f"{name} needs a real model, and this server runs the fake backend")
        if options.capture and options.capture.gradient_of is not None:
            raise ValueError("gradient_of needs a real model, and this server runs the fake backend")
        if options.edited_sites:
            raise ValueError("a program that edits needs a real model, and this server runs the fake backend")
        if readout.uses_head:
            name = "lens" if options.capture and options.capture.lens else 'the site "logits"'
            raise ValueError(f"{name} needs a real model, and this server runs the fake backend")

    def load_adapter(self, adapter: object) -> NoReturn:
        raise ValueError("adapters need a real model, and this server runs the fake backend")

    def launch(self, plan: Plan) -> tuple[Plan, np.ndarray]:
        return plan, self.computations.members[plan.spans.slots]

    def sample(self, launched: object) -> None:
        pass

    def collect(self, launched: tuple[Plan, np.ndarray]) -> StepResult:
        plan, requests = launched
        contexts: list[int] = []
        token_ids, num_accepted, logprobs = [], [], {}
        for index, (table, request) in enumerate(zip(plan.block_tables.tolist(), requests, strict=False)):
            (first, end, _), num_guesses = plan.batch.bounds(index), int(plan.batch.num_guesses[index])
            # A token is missing only if the step before failed, and then no one reads its row.
            known = [*request.token_ids[first:end], 0][: end - first - num_guesses]
            contexts += [self._forward(table, first + at, each) for at, each in enumerate(known)]
            if plan.batch.samples[index]:
                first_row, options = len(contexts) - 1, request.sampling
                sampled = self._guess_and_verify(request, table, end - num_guesses, num_guesses, contexts)
                if options.wants_logprobs:
                    logprobs[request.request_id] = [
                        _sampled_logprobs(contexts[first_row + at], request, sampled[:at], token_id)
                        for at, token_id in enumerate(sampled)
                    ]
                request.token_ids += sampled
                token_ids += sampled
                num_accepted.append(len(sampled) - 1)
        prompt_logprobs = {}
        for index, first, num_rows, offset in plan.scored:
            request = requests[index]
            pairs = zip(contexts[offset : offset + num_rows], request.token_ids[first + 1 :], strict=False)
            top_count = request.sampling.prompt_logprobs
            prompt_logprobs[request.request_id] = [_logprobs(*pair, top_count, request) for pair in pairs]
        ranks = {name: [_rank(next(iter(entry.values()))) for entry in own] for name, own in prompt_logprobs.items()}
        tapped = self._read_taps(plan, readouts_of(plan, requests), contexts)
        return StepResult(token_ids, {}, logprobs, prompt_logprobs, tapped, {}, num_accepted, ranks)

    def _forward(self, table: Sequence[int], position: int, token_id: int) -> int:
        def slot(at: int) -> int:
            return table[at // _BLOCK_SIZE] * _BLOCK_SIZE + at % _BLOCK_SIZE

        before = self._cache[slot(position - 1)] if position else 0
        self._cache[slot(position)] = context = (before * 1_000_003 + token_id + 1) % (2**31 - 1)
        return context

    def _guess_and_verify(
        self, request: Computation, table: Sequence[int], position: int, num_guesses: int, contexts: list[int]
    ) -> list[int]:
        """Adds every guess's row to `contexts`, right or wrong. Gives the accepted guesses, and one token more."""
        sampled, is_right = [_choose(contexts[-1], request, [])], True
        for at in range(position, position + num_guesses):
            guess = sampled[-1] + (contexts[-1] % 3 == 0)
            is_right &= guess == sampled[-1]
            contexts.append(self._forward(table, at, guess))
            if is_right:
                sampled.append(_choose(contexts[-1], request, sampled))
        return sampled

    def _read_taps(self, plan: Plan, readouts: list[Readout], contexts: list[int]) -> list[np.ndarray]:
        store = self._state_cache.store_for(plan, readouts)
        if store.sites:
            for layer, rows in enumerate(np.sin(_FREQUENCIES * (np.array(contexts)[:, None] / 2**20))):
                store.write(layer_site(layer), rows)
        tapped = [self._state_cache.read(store, *each) for each in zip(plan.taps, readouts, strict=True)]
        self._state_cache.write(store, plan.cache_writes)
        return tapped


def _token_at(context: int, rank: int) -> int:
    return _ALPHABET[(context + rank) % len(_ALPHABET)]


def _logprob(context: int, token_id: int) -> float:
    if token_id not in _ALPHABET:
        return _OTHER_LOGPROB
    return _RANK_LOGPROBS[(token_id - _ALPHABET.start - context) % len(_ALPHABET)]


def _rank(logprob: float) -> int:
    return 1 + sum(each > logprob for each in _RANK_LOGPROBS)


def _logprobs(context: int, token_id: int, top_count: int | None, request: Computation) -> Logprobs:
    ranks = range(top_count or 0)
    top = [_token_at(context, rank) if rank < len(_ALPHABET) else rank + _ALPHABET.start for rank in ranks]
    return {each: _logprob(context, each) for each in (token_id, *top, *request.sampling.logprob_token_ids)}


def _choose(context: int, request: Computation, accepted: list[int]) -> int:
    options = request.sampling
    if not (options.temperature or _is_penalized(options) or options.logit_bias or request.bans):
        return _token_at(context, 0)
    logits = _processed_logits(context, request, accepted)
    if not options.temperature or len(logits) == 1:
        return next(iter(logits))
    chance = random.Random(f"{options.seed or 0} {context}")
    return chance.choices(list(logits), list(map(math.exp, logits.values())))[0]


def _is_penalized(options: Sampling) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1)


def _processed_logits(context: int, request: Computation, accepted: list[int]) -> dict[int, float]:
    """Of the tokens that can be sampled, the likeliest first and at 0. If there is none, it has one all the same."""
    options, history = request.sampling, request.token_ids + accepted
    candidates = (*_ALPHABET, *options.logit_bias, *(options.allowed_token_ids or ()))
    logits = {token_id: _logprob(context, token_id) for token_id in candidates}
    if _is_penalized(options):
        for token_id in logits.keys() & history:
            logits[token_id] *= options.repetition_penalty
        for token_id, count in Counter(history[request.num_prompt_tokens :]).items():
            logits[token_id] -= options.presence_penalty + options.frequency_penalty * count
    for token_id, bias in options.logit_bias.items():
        logits[token_id] += bias
    if request.bans is not None:
        logits |= {token_id: -math.inf for token_id in logits if not request.bans.allow(token_id, history)}
    ranked = sorted(logits, key=lambda token_id: -logits[token_id])
    if (top := logits[ranked[0]]) == -math.inf:
        return {ranked[0]: 0.0}
    scaled = [(logits[token_id] - top) / (options.temperature or 1) for token_id in ranked]
    if options.temperature:
        weights = list(map(math.exp, scaled[: options.top_k if options.top_k > 0 else None]))
        mass = np.cumsum(weights)
        count = min(int(np.searchsorted(mass, options.top_p * mass[-1])) + 1, sum(w >= options.min_p for w in weights))
        del scaled[count:]
    return dict(zip(ranked, scaled, strict=False))


def _sampled_logprobs(context: int, request: Computation, accepted: list[int], token_id: int) -> Logprobs:
    options = request.sampling
    if not options.wants_processed:
        return _logprobs(context, token_id, options.logprobs, request)
    logits = _processed_logits(context, request, accepted)
    total = math.log(sum(map(math.exp, logits.values())))
    named = (token_id, *list(logits)[: options.logprobs or 0], *options.logprob_token_ids)
    return options.shown({each: logits.get(each, -math.inf) - total for each in named})


def load(context: BackendContext) -> StepLoop:
    config = context.config
    max_model_len = config.max_model_len or 4096
    state_cache_mb = 16 if config.state_cache_mb is None else config.state_cache_mb
    scheduling = SchedulerConfig(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or 2048,
        num_blocks=-(-(config.kv_cache_tokens or max(1 << 18, max_model_len)) // _BLOCK_SIZE),
        block_size=_BLOCK_SIZE,
        num_state_blocks=int(state_cache_mb * MB) // _STATE_BLOCK_BYTES,
        state_block_bytes=_STATE_BLOCK_BYTES,
        max_guesses=config.draft_tokens,
    )
    info = Info(
        model=config.served_model_name or config.model,
        weights_id=_WEIGHTS_ID,
        backend=config.backend,
        num_layers=NUM_LAYERS,
        hidden_size=HIDDEN_SIZE,
        vocab_size=VOCAB_SIZE,
        max_model_len=max_model_len,
        max_num_seqs=scheduling.max_num_seqs,
        kv_cache_tokens=scheduling.num_blocks * _BLOCK_SIZE,
        dtype="float32",
        device="cpu",
        sites=residual_sites(NUM_LAYERS, HIDDEN_SIZE),
    )
    runner = FakeRunner(scheduling)
    return StepLoop(context, info, CharacterTokenizer(), scheduling, runner, overlap=bool(config.overlap))
