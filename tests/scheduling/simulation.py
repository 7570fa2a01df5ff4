"""Drives the real scheduler, splitter and outbox with a model that is a hash of the tokens so far.

The hashes are stored in a paged cache through each request's block table, so a block that is shared, freed or
skipped wrongly gives wrong rows. A recurrent model keeps a second hash for each request, which must agree.
What each reader should get is worked out apart from all that, by `expected`.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from omni.config import MonitorConfig
from omni.program.compile import compile_capture, compile_probe
from omni.program.device import Device
from omni.program.model_sites import ModelSites
from omni.program.readout import Readout
from omni.program.store import StateCache, readouts_of
from omni.server.monitoring import Monitor, Screening
from omni.transport import framing
from scheduling import Capture, StepResult
from scheduling.batch import Span
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.chunks import FILTERED, POSITION_BYTES, Details
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader
from scheduling.plan import Plan
from scheduling.request import RequestState
from scheduling.splitter import OutputSplitter
from scheduling.tenants import Tenant

VOCAB = 6
STOP_TOKEN = 0
WIDE_SITE = "z.0"  # three columns, where a layer has two
ROW_BYTES = 8 + POSITION_BYTES  # of one layer


def mix(context, token_id):
    return (context * 131 + token_id + 1) % 65_521


def contexts_of(token_ids, salt):
    contexts = [salt]
    for token_id in token_ids:
        contexts.append(mix(contexts[-1], token_id))
    return contexts[1:]


def state(context, layer):
    return [context, 7, context + 1] if layer == WIDE_SITE else [context, layer]


MODEL = ModelSites(backend="fake", dtype="float32", num_layers=2, hidden_size=2, vocab_size=VOCAB, sites={WIDE_SITE: 3})
FLAGGED_ABOVE = 63_000.5  # about one row in 30
MONITOR = Monitor(
    MonitorConfig(name="high", layer=1, probe=""), compile_probe(MODEL, 1, np.array([1, 0]), -FLAGGED_ABOVE), None
)


def sent(plan):
    """As another process would get it."""
    return framing.decode(framing.encode(plan), Plan)


class Poisoning(Device):
    """So that a row that was never written can't pass for a right one."""

    def empty(self, shape, dtype):
        return np.full(shape, np.nan, dtype)


class Received(NamedTuple):
    token_ids: list
    positions: list
    rows: np.ndarray | None
    details: Details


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
    is_monitored: bool = False
    runs: tuple = ()  # of positions that must share a step
    origin: int = 0  # the positions before it stand for an encoder's
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    request: RequestState = None
    flags: list = field(default_factory=list)

    def expected(self):
        """The generated tokens, and every position's context."""
        generated = []
        while len(generated) < self.max_tokens and not (self.stops and generated[-1:] == [STOP_TOKEN]):
            generated.append(contexts_of(self.prompt + generated, self.salt)[-1] % VOCAB)
        return generated, contexts_of(self.prompt + generated, self.salt)

    def flagged_position(self):
        flagged = (at for at, context in enumerate(self.expected()[1]) if context > FLAGGED_ABOVE)
        return next(flagged, None) if self.is_monitored else None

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
    def __init__(self, config, window_bytes=1 << 30, total_bytes=1 << 40, overlap=False, seed=0):
        self.config = config
        self.outbox = Outbox(window_bytes, total_bytes)
        self.scheduler = Scheduler(config, self.outbox.credit)
        self.splitter = OutputSplitter(self.scheduler.table)
        self.overlap = overlap
        self.cases = {}
        self.failing = False
        self.num_accepted = self.num_rejected = 0
        self._rng = random.Random(seed)
        self._consumers = {}
        self._cache = {}
        self._recurrent = {}  # by index: a length, and the hash of that many tokens
        self.num_restored = 0
        self._state_cache = StateCache(Poisoning(), config.num_state_blocks * config.block_size, 2, np.float32)
        self._told = {}  # by serial: all that the model knows of each request
        self._in_flight = deque()
        self._last_samples = []

    def add(self, case):
        readouts = [MONITOR.readout]
        for consumer in case.consumers:
            capture = consumer.capture
            readouts.append(compile_capture(MODEL, capture) if capture else Readout())
            consumer.channel = Channel(self.outbox, self.outbox.new_share())
            is_decoders = capture is not None and capture.positions in ("generated", "last_prompt")
            consumer.reader = Reader(
                consumer.channel,
                readouts[-1].format,
                capture.select(len(case.prompt)) if capture else (),
                origin=case.origin * is_decoders,
                include_last=bool(capture and capture.include_last),
                lossless=consumer.lossless,
            )
            self._consumers[consumer.reader] = consumer
        readers, gate = [consumer.reader for consumer in case.consumers], None
        if case.is_monitored:
            readers.append(
                Reader(readers[0].channel, MONITOR.readout.format, range(999), include_last=True, feeds_gate=True)
            )
            prompt = range(case.origin, len(case.prompt))
            gate = Screening({readers[-1]: MONITOR}, prompt, lambda flag: case.flags.append(flag.position), causal=True)
        case.request = request = RequestState(
            str(len(self.cases)),
            case.prompt,
            case.max_tokens,
            readers,
            tenant=case.tenant,
            priority=case.priority,
            gate=gate,
            scores_prompt=case.scores_prompt,
            runs=case.runs,
            origin=case.origin,
            stop_token_ids=[STOP_TOKEN] if case.stops else [],
            extra_keys=[(run.start, b"%d" % run.stop) for run in case.runs] + [(0, b"%d" % case.salt)],
        )
        self.cases[request] = case
        self.scheduler.add(request)
        by_key = {readout.format.key: readout for readout in readouts}
        self._told[request.serial] = SimpleNamespace(request_id=request.request_id, salt=case.salt, readouts=by_key)
        return case

    def end(self, request, reason):
        if not request.finished:
            self._publish(self.splitter.end(request, reason))
            self.scheduler.remove(request)
            del self._told[request.serial]

    def step(self):
        """Whether anything happened."""
        step = self.scheduler.next_step()
        busy = bool(step or self._in_flight)
        if step:
            plan, computing = step.plan, step.requests[: len(step.plan.batch.slots)]
            assert plan.num_rows <= self.config.max_num_batched_tokens + self.config.max_run_rows
            for request, first, end in zip(
                computing, plan.batch.first_positions, plan.batch.end_positions, strict=True
            ):
                assert not 0 < first < request.origin
                assert not any(run.start < end < run.stop for run in self.cases[request].runs)
            assert len(self.scheduler.running) <= self.config.max_num_seqs
            tables = {request: self.scheduler.running.blocks_of(request).tolist() for request in computing}
            self._check_no_block_in_flight_is_reused(plan, tables)
            self._in_flight.append((step, tables, self._forward(sent(plan))))
        while len(self._in_flight) > (self.overlap and bool(step)):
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

    def _check_no_block_in_flight_is_reused(self, plan, tables):
        for index, request in enumerate(tables):
            positions = range(*plan.batch.bounds(index)[:2])
            written = {tables[request][at // self.config.block_size] for at in positions}
            for _, earlier, _ in self._in_flight:
                assert not any(written & set(blocks) for other, blocks in earlier.items() if other is not request)

    def _forward(self, plan):
        """Like a device, it reads only the plan, what it was told of each request, and its own last samples."""
        inputs = plan.token_ids.copy()
        inputs[plan.pending_rows] = [self._last_samples[index] for index in plan.pending_sources]
        packed, token_ids, num_accepted, self._last_samples = [], [], [], []
        told = [self._told[serial] for serial in plan.spans.serials]
        self._copy_states(plan.copies_before)
        for index, table in enumerate(plan.block_tables.tolist()):
            (first, end, offset), num_guesses = plan.batch.bounds(index), plan.batch.num_guesses[index]
            span = Span("", first, end - first, offset, plan.batch.samples[index])
            rows = range(span.offset, span.offset + span.num_rows)
            sampled, is_right = [], True
            for row in rows:
                token_id = int(inputs[row])
                if row >= rows.stop - num_guesses:
                    token_id = (packed[-1] + (self._rng.random() < 0.3)) % VOCAB
                    is_right &= token_id == packed[-1] % VOCAB
                packed.append(self._compute(table, int(plan.positions[row]), token_id, told[index].salt))
                if span.samples and is_right and row >= rows.stop - num_guesses - 1:
                    sampled.append(packed[-1] % VOCAB)
            if self.config.recurrent:
                self._advance_state(plan.running_indices[index], span, inputs[rows].tolist(), told[index].salt)
                assert self._recurrent[plan.running_indices[index]][1] == packed[-1]
            if span.samples:
                token_ids += sampled
                num_accepted.append(len(sampled) - 1)
                self._last_samples.append(sampled[-1])
                self.num_accepted += num_accepted[-1]
                self.num_rejected += num_guesses - num_accepted[-1]
        self._copy_states(plan.copies_after)
        prompt_logprobs = {
            told[index].request_id: [{0: float(each)} for each in packed[offset : offset + num_rows]]
            for index, _, num_rows, offset in plan.scored
        }
        readouts = readouts_of(plan, told)
        store = self._state_cache.store_for(plan, readouts)
        for layer in (0, 1, 2, WIDE_SITE) if packed else ():
            store.write(MODEL.site(layer).name, np.array([state(each, layer) for each in packed]))
        tapped = [self._state_cache.read(store, *each) for each in zip(plan.taps, readouts, strict=True)]
        self._state_cache.write(store, plan.cache_writes)
        return StepResult(token_ids, prompt_logprobs=prompt_logprobs, tapped=tapped, num_accepted=num_accepted)

    def _advance_state(self, index, span, token_ids, salt):
        length, context = self._recurrent[index] or (0, salt)
        assert length == span.first_position
        self._recurrent[index] = span.end_position, contexts_of(token_ids, context)[-1]

    def _copy_states(self, copies):
        for source, target in copies:
            assert target < self.config.num_recurrent_states
            self._recurrent[target] = None if source is None else self._recurrent[source]
            self.num_restored += source is not None and target < self.config.max_num_seqs
        if recurrent := self.config.recurrent:
            snapshots = [each for index, each in self._recurrent.items() if each and index >= self.config.max_num_seqs]
            assert sum(recurrent.size_at(length) for length, _ in snapshots) <= recurrent.snapshot_bytes

    def _compute(self, table, position, token_id, salt):
        def slot(at):
            return table[at // self.config.block_size], at % self.config.block_size

        self._cache[slot(position)] = mix(self._cache[slot(position - 1)] if position else salt, token_id)
        return self._cache[slot(position)]

    def _collect(self, step, _tables, result):
        fails, self.failing = self.failing, False
        output = None if fails else self.splitter.split(step.requests, step.claims, result)
        for request in self.scheduler.complete(step, None if fails else result):
            del self._told[request.serial]
        if output:
            self._publish(output)
        for request in step.requests if fails else ():
            self.end(request, "error")

    def _publish(self, output):
        chunks = output.chunks
        assert not output.errors
        # No row travels but in a chunk, where it is checked: a rejected guess's must not even reach the wire.
        places = zip(chunks.array_indices, chunks.row_starts, chunks.positions, strict=True)
        used = {(array, start + row) for array, start, positions in places for row in range(len(positions))}
        assert sum(each.shape[1] for each in chunks.arrays if each is not None) == len(used)
        for index, reader in enumerate(output.readers):
            received = (
                chunks.token_ids[index],
                [reader.origin + position for position in chunks.positions[index]],
                chunks.rows(index),
                chunks.details.get(index, {}),
            )
            self._consumers[reader].outputs.append(Received(*received))
        if output.readers:
            self.outbox.put([reader.channel for reader in output.readers], chunks)

    def check_promise(self):
        for case in self.cases.values():
            for consumer in case.consumers:
                _check_consumer(case, consumer)
        running, table = self.scheduler.running, self.scheduler.table
        assert running.kv_blocks.num_held == running.state_blocks.num_held == 0
        assert len(running) == len(running.waiting) == len(running.prefixes) == len(table) == len(table.readers) == 0
        assert len(table.tenants) == 0 and not table.tenants.is_queued.any()
        assert self.outbox.total.used == 0 and not self._told
        assert running.snapshots is None or running.snapshots.num_held == 0


def _check_consumer(case, consumer):
    reasons = [output.details.get("finish_reason") for output in consumer.outputs]
    assert reasons[-1] is not None and not any(reasons[:-1])
    whole = reasons[-1] in ("stop", "length", FILTERED)
    generated, contexts = case.expected()
    end = case.flagged_position()
    assert case.flags == ([end] if reasons[-1] == FILTERED else [])
    assert not whole or (reasons[-1] == FILTERED) == (end is not None)
    generated = generated if end is None else generated[: max(0, end - len(case.prompt))]

    def same(actual, expected):
        assert actual == (expected if whole else expected[: len(actual)])

    same(consumer.token_ids, generated)
    scores = [entry for output in consumer.outputs for entry in output.details.get("prompt_logprobs", ())]
    scored = [None] + [{0: each} for each in contexts[case.origin : len(case.prompt) - 1]]
    same(scores, scored[: None if end is None else max(0, end - case.origin)] if case.scores_prompt else [])
    capture = consumer.capture
    if capture is None:
        assert not consumer.positions
        return
    owed = case.expected_positions(capture)
    if capture.pool and end is not None:  # only a mean that was whole before the flagged step
        assert consumer.positions in ([], [at for at in owed[-1:] if at < end])
    elif capture.pool:
        same(consumer.positions, owed[-1:])
    else:
        owed = [at for at in owed if end is None or at < end]
        seen = [
            each
            for output in consumer.outputs
            for each in [None] * output.details.get("dropped", 0) + list(output.positions)
        ]
        same([owed[index] if each is None else each for index, each in enumerate(seen)], owed)
        assert None not in seen or not consumer.lossless
    for output in consumer.outputs:
        assert output.rows.shape[1] == len(output.positions)
        edges = np.cumsum([len(state(0, layer)) for layer in capture.layers[:-1]], dtype=int)
        sites = np.split(output.rows[0], edges, axis=1) if WIDE_SITE in capture.layers else output.rows
        for layer, rows in zip(capture.layers, sites, strict=True) if output.positions else ():
            expected = np.array([state(contexts[at], layer) for at in (owed if capture.pool else output.positions)])
            expected = expected.mean(axis=0, keepdims=True) if capture.pool else expected
            expected = expected if capture.project is None else expected @ capture.project
            assert rows.shape == expected.shape and (abs(rows - expected) <= 1e-5 * expected).all()
