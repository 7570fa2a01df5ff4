"""Drives the real scheduler, output processor and outbox with a model that is a hash of the tokens so far.

The hashes are stored in a paged cache through each request's block table, so a block that is shared, freed or
skipped wrongly gives wrong rows. What each reader should get is worked out apart from all that, by `expected`.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from scheduling import Capture, OutputProcessor, StepResult
from scheduling.outbox import Outbox
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling
from scheduling.scheduler import Scheduler

VOCAB = 6
STOP_TOKEN = 0
ROW_BYTES = 10


def mix(context, token_id):
    return (context * 131 + token_id + 1) % 65_521


def contexts_of(token_ids, salt):
    contexts = [salt]
    for token_id in token_ids:
        contexts.append(mix(contexts[-1], token_id))
    return contexts[1:]


def state(context, layer):
    return [context, layer]


@dataclass
class Consumer:
    capture: Capture | None
    lossless: bool = True
    reader: Reader = None
    channel: object = None
    outputs: list = field(default_factory=list)

    @property
    def positions(self):
        return [position for output in self.outputs for position in output.positions]

    @property
    def token_ids(self):
        return [token_id for output in self.outputs for token_id in output.token_ids]


@dataclass
class Case:
    prompt: list
    max_tokens: int
    consumers: list
    stops: bool = False
    scores_prompt: bool = False
    salt: int = 0
    request: Request = None

    def expected(self):
        """The generated tokens, and every position's context."""
        generated = []
        while len(generated) < self.max_tokens and not (self.stops and generated[-1:] == [STOP_TOKEN]):
            generated.append(contexts_of(self.prompt + generated, self.salt)[-1] % VOCAB)
        return generated, contexts_of(self.prompt + generated, self.salt)

    def expected_positions(self, capture):
        generated, contexts = self.expected()
        length = len(self.prompt)
        reached = range(len(contexts) - (bool(generated) and not capture.include_last))
        rules = {
            "all": lambda at: True,
            "prompt": lambda at: at < length,
            "generated": lambda at: at >= length,
            "last_prompt": lambda at: at == length - 1,
        }
        if isinstance(capture.positions, str):
            return list(filter(rules[capture.positions], reached))
        return [at for at in reached if at in capture.positions or (at < length and at - length in capture.positions)]


class Simulation:
    def __init__(self, budgets, window_bytes=1 << 30, total_bytes=1 << 40, overlap=False):
        self.budgets = budgets
        self.scheduler = Scheduler(budgets)
        self.processor = OutputProcessor()
        self.outbox = Outbox(window_bytes, total_bytes)
        self.overlap = overlap
        self.cases = {}
        self.failing = False
        self._consumers = {}
        self._cache = {}
        self._in_flight = deque()
        self._sampled = {}

    def add(self, case):
        for consumer in case.consumers:
            capture = consumer.capture
            consumer.channel = self.outbox.open(self.outbox.new_share())
            consumer.reader = Reader(
                capture,
                tuple(capture.layers) if capture else (),
                capture.select(len(case.prompt)) if capture else (),
                channel=consumer.channel,
                row_bytes=ROW_BYTES if capture else 0,
                lossless=consumer.lossless,
            )
            self._consumers[consumer.reader] = consumer
        case.request = Request(
            str(len(self.cases)),
            case.prompt,
            Sampling(max_tokens=case.max_tokens, prompt_logprobs=0 if case.scores_prompt else None),
            [consumer.reader for consumer in case.consumers],
            stop_token_ids=[STOP_TOKEN] if case.stops else [],
            marks=[(0, b"%d" % case.salt)] if case.salt else [],
        )
        self.cases[case.request] = case
        self.processor.track(case.request)
        self.scheduler.add(case.request)
        return case

    def end(self, request, reason):
        if not request.finished:
            self._publish(self.processor.finish(request.request_id, reason))
            self.scheduler.remove(request)

    def step(self):
        """Whether anything happened."""
        plan = self.scheduler.next_plan()
        busy = bool(plan.work or self._in_flight)
        if plan.work:
            plan.batch.check()
            assert plan.num_rows <= self.budgets.max_num_batched_tokens
            assert len(self.scheduler.running) <= self.budgets.max_num_seqs
            self._check_no_block_in_flight_is_reused(plan)
            tables = {work.request: list(work.request.block_ids) for _, work in plan.computed}
            self._in_flight.append((plan, tables, self._forward(plan)))
        while len(self._in_flight) > (self.overlap and bool(plan.work)):
            self._collect(*self._in_flight.popleft())
        return busy

    def acknowledge(self, consumers):
        for consumer in consumers:
            consumer.channel.acknowledge(consumer.channel.next_seq)

    def run(self, reading=None):
        """Until nothing moves, while the given consumers, or all, keep reading."""
        for _ in range(100_000):
            self.acknowledge(self._consumers.values() if reading is None else reading)
            if not self.step():
                return
        raise AssertionError("the scheduler makes no progress")

    def _slot(self, request, position):
        size = self.budgets.block_size
        return request.block_ids[position // size], position % size

    def _check_no_block_in_flight_is_reused(self, plan):
        for _, tables, _ in self._in_flight:
            for span, work in plan.computed:
                written = {self._slot(work.request, at)[0] for at in range(span.first_position, span.end_position)}
                assert not any(written & set(blocks) for other, blocks in tables.items() if other is not work.request)

    def _forward(self, plan):
        packed, token_ids, prompt_logprobs, sampled = [], [], {}, {}
        for span, work in plan.computed:
            request = work.request
            known = [*request.token_ids, self._sampled.get(request)]
            for position in range(span.first_position, span.end_position):
                before = self._cache[self._slot(request, position - 1)] if position else self.cases[request].salt
                self._cache[self._slot(request, position)] = mix(before, known[position])
                packed.append(self._cache[self._slot(request, position)])
            if span.samples:
                sampled[request] = packed[-1] % VOCAB
                token_ids.append(sampled[request])
            if work.scored is not None:
                rows = [at - span.first_position + span.offset for at in work.scored]
                prompt_logprobs[span.request_id] = [{0: float(packed[row])} for row in rows]
        self._sampled = sampled
        hidden = {layer: np.array([state(each, layer) for each in packed], np.float32) for layer in range(3)}
        return StepResult(token_ids, prompt_logprobs=prompt_logprobs, tapped=[tap.read(hidden) for tap in plan.taps])

    def _collect(self, plan, _tables, result):
        if self.failing:
            self.failing = False
            self.scheduler.complete(plan, None)
            for work in plan.work:
                self.end(work.request, "error")
        else:
            outputs = self.processor.collect(plan, result)
            self.scheduler.complete(plan, result)
            self._publish(outputs)

    def _publish(self, outputs):
        for output in outputs:
            consumer = self._consumers[output.reader]
            consumer.outputs.append(output)
            consumer.channel.put(output, 1 + ROW_BYTES * len(output.positions))

    def check_promise(self):
        for case in self.cases.values():
            for consumer in case.consumers:
                _check_consumer(case, consumer)
        scheduler = self.scheduler
        assert scheduler.blocks.num_free == self.budgets.num_blocks
        assert (len(scheduler.running), len(scheduler.waiting), scheduler.states.num_pinned) == (0, 0, 0)
        assert scheduler.states.used_bytes <= self.budgets.state_cache_bytes
        assert self.outbox.buffered_bytes == 0
        assert not self.processor.requests


def _check_consumer(case, consumer):
    reasons = [output.finish_reason for output in consumer.outputs]
    assert reasons[-1] is not None and not any(reasons[:-1])
    whole = reasons[-1] in ("stop", "length")
    generated, contexts = case.expected()

    def same(actual, expected):
        assert actual == (expected if whole else expected[: len(actual)])

    same(consumer.token_ids, generated)
    scores = [entry for output in consumer.outputs for entry in output.prompt_logprobs]
    same(scores, [None] + [{0: each} for each in contexts[: len(case.prompt) - 1]] if case.scores_prompt else [])
    capture = consumer.capture
    if capture is None:
        assert not consumer.positions
        return
    owed = case.expected_positions(capture)
    if capture.pool:
        same(consumer.positions, owed[-1:])
    else:
        seen = [each for output in consumer.outputs for each in [None] * output.dropped + list(output.positions)]
        same([owed[index] if each is None else each for index, each in enumerate(seen)], owed)
        assert None not in seen or not consumer.lossless
    for output in consumer.outputs:
        for layer, rows in output.hidden.items():
            expected = np.array([state(contexts[at], layer) for at in (owed if capture.pool else output.positions)])
            expected = expected.mean(axis=0, keepdims=True) if capture.pool else expected
            expected = expected if capture.project is None else expected @ capture.project
            assert rows.shape == expected.shape and (abs(rows - expected) <= 1e-5 * expected).all()
        assert list(output.hidden) == (list(capture.layers) if output.positions else [])
