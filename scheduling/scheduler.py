"""Continuous batching. There is no prefill or decode phase: a request has computed n of its m positions, and each
step hands out a token budget, running requests first."""

from collections.abc import Sequence
from itertools import count

import msgspec

from scheduling.batch import Span, StepResult
from scheduling.blocks import BlockPool
from scheduling.plan import Plan, Work
from scheduling.prefix import Prefix
from scheduling.request import Request
from scheduling.state_cache import StateCache
from scheduling.waiting import WaitingQueue


class Budgets(msgspec.Struct, frozen=True, kw_only=True):
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    state_cache_bytes: int
    causal: bool = True  # if not, a row depends on later ones: prompts run whole, and share nothing


class Scheduler:
    """Every plan from `next_plan` that has work must go to `complete`, in order. Two may be in flight at once."""

    def __init__(self, budgets: Budgets) -> None:
        self.budgets = budgets
        self.blocks = BlockPool(budgets.num_blocks)
        self.states = StateCache(budgets.state_cache_bytes)
        self.waiting = WaitingQueue()
        self.running: dict[Request, None] = {}  # in order of admission
        self.num_preemptions = 0
        self.num_computed_tokens = 0
        self.num_cached_tokens = 0
        self._steps = count()
        self._completed_step = -1
        self._prefixes: dict[Request, Prefix] = {}
        self._parked: dict[Request, None] = {}  # running, but out of credit or of input
        self._retired: list[tuple[int, list[int]]] = []  # blocks given up, and the step that still uses them
        self._leaders: dict[bytes, Request] = {}  # who is computing each prompt block
        self._led_hashes: dict[Request, list[bytes]] = {}
        self._followed_at: dict[Request, int] = {}

    @property
    def num_parked(self) -> int:
        return len(self._parked) + self.waiting.num_parked

    def add(self, request: Request) -> None:
        if not self.budgets.causal:
            request.marks.append((0, b"request " + request.request_id.encode()))
        self._prefixes[request] = Prefix(request, self.budgets.block_size, self.blocks, self.states)
        self.waiting.add(request)

    def extend(self, request: Request, token_ids: Sequence[int]) -> None:
        """Give an open-ended request more input."""
        request.token_ids += token_ids
        request.num_known_tokens += len(token_ids)
        self._parked.pop(request, None)
        self.waiting.resume(request)

    def remove(self, request: Request) -> None:
        """Forget a finished request, wherever it is."""
        if request in self.running:
            self._vacate(request)
        self.waiting.remove(request)
        self._prefixes.pop(request, None)
        self._followed_at.pop(request, None)

    def next_plan(self) -> Plan:
        plan = Plan(next(self._steps))
        budget = self.budgets.max_num_batched_tokens
        has_room = True
        for request in list(self.running):
            if plan.num_rows < budget and request in self.running:
                has_room &= self._schedule(request, plan)
        while has_room and plan.num_rows < budget and (admitted := self._admit()):
            has_room = self._schedule(admitted, plan)
        return plan

    def complete(self, plan: Plan, result: StepResult | None) -> None:
        """Account for a step that the output processor has seen. `result` is None if the step failed."""
        self._completed_step = plan.step
        block_size = self.budgets.block_size
        for span, work in plan.computed:
            request, end = work.request, span.first_position + span.num_rows
            prefix = self._prefixes.get(request)
            if prefix is not None and result is not None and request.request_id not in result.errors:
                if work.keep is not None and work.keep.index is not None:
                    prefix.keep(work.keep.positions[0], result.tapped[work.keep.index])
                if end % block_size < span.num_rows:  # it filled a block
                    prefix.publish(end)
            if request in self._led_hashes and end >= request.num_prompt_tokens:
                self._stop_leading(request)
        for work in plan.work:
            if work.request.finished:
                self.remove(work.request)
        retired, self._retired = self._retired, []
        for step, blocks in retired:
            self._release(blocks, step)

    def _schedule(self, request: Request, plan: Plan) -> bool:
        """Give a running request its span. False if there is no room for it."""
        first = request.num_computed_tokens
        budget = self.budgets.max_num_batched_tokens - plan.num_rows
        stop = request.num_known_tokens
        if stop > request.end_position or stop > first + budget:
            stop = min(request.end_position, first + budget)
        if stop <= first and not request.is_starved:
            return True  # its last step is in flight
        for reader in request.readers:
            stop = reader.affordable(stop)
        if not self.budgets.causal and stop > first:
            if request.end_position > budget:
                return False
            stop = request.end_position  # past its credit, if need be
        prefix = self._prefixes[request]
        if prefix.pinned:
            self._replay(request, prefix, min(stop, first), plan)
        if stop <= first:
            self._parked[request] = None
            self._stop_leading(request)  # or a slow reader would delay its followers
            return True
        if self._parked:
            self._parked.pop(request, None)
        if stop > len(request.block_ids) * self.budgets.block_size and not self._grow(request, stop):
            return False

        samples = stop == request.num_known_tokens < request.max_length
        span = Span(request.request_id, first, stop - first, plan.num_rows, samples)
        work = plan.add_span(request, span)
        if first < request.num_prompt_tokens:
            work.keep = plan.add_tap(prefix.tap_for_cache(span), span)
            scored_stop = min(stop + 1, request.num_prompt_tokens)
            if request.num_scored_tokens < scored_stop:
                work.scored = range(request.num_scored_tokens - 1, scored_stop - 1)
                request.num_scored_tokens = scored_stop
        request.num_computed_tokens = stop
        request.num_known_tokens += samples
        request.last_step = plan.step
        self.num_computed_tokens += span.num_rows
        return True

    def _replay(self, request: Request, prefix: Prefix, stop: int, plan: Plan) -> None:
        claims = [prefix.replay(reader.claim(stop)) for reader in request.readers]
        if any(claims):
            plan.work.append(Work(request, None, claims))
            request.last_step = plan.step
        if stop == request.num_computed_tokens:
            prefix.unpin()

    def _admit(self) -> Request | None:
        while self._has_slot() and (request := self.waiting.pop()):
            if channel := request.blocker():
                self.waiting.park(request, channel)
                continue
            prefix = self._prefixes[request]
            cached, keys = prefix.find()
            if leader := self._leader_for(request, prefix, len(cached)):
                self.waiting.follow(request, leader)
                continue
            # Blocks for the whole input, so that a prompt is never started only to be preempted by its own growth.
            needed = self._blocks_for(min(request.num_known_tokens, request.end_position)) - len(cached)
            if request.last_step > self._completed_step or not self._make_room(needed, cached):
                self.waiting.put_back(request)
                return None
            prefix.take(cached, keys)
            request.block_ids.extend(cached + self.blocks.allocate(needed))
            request.num_computed_tokens = len(cached) * self.budgets.block_size
            self.num_cached_tokens += request.num_computed_tokens
            self.running[request] = None
            self._lead(request, prefix, len(cached))
            return request
        return None

    def _has_slot(self) -> bool:
        return len(self.running) < self.budgets.max_num_seqs or self._parked_victim() is not None

    def _make_room(self, num_blocks: int, cached: list[int]) -> bool:
        """A newcomer may displace parked requests, and no others."""
        while len(self.running) >= self.budgets.max_num_seqs or not self.blocks.can_allocate(num_blocks, cached):
            victim = self._parked_victim()
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _grow(self, request: Request, num_positions: int) -> bool:
        needed = self._blocks_for(num_positions) - len(request.block_ids)
        while not self.blocks.can_allocate(needed):
            if self._retired:
                return False  # blocks come back with the step in flight, so no one else need lose theirs
            victim = self._parked_victim() or next(reversed(self.running))
            self._preempt(victim)
            if victim is request:
                return False
        request.block_ids.extend(self.blocks.allocate(needed))
        return True

    def _parked_victim(self) -> Request | None:
        return next((request for request in self._parked if request.last_step <= self._completed_step), None)

    def _preempt(self, request: Request) -> None:
        (self.waiting.hold if request.is_starved else self.waiting.put_back)(request)
        self._vacate(request)
        self.num_preemptions += 1

    def _vacate(self, request: Request) -> None:
        del self.running[request]
        self._parked.pop(request, None)
        self._prefixes[request].unpin()
        self._stop_leading(request)
        self._release(request.block_ids.tolist(), request.last_step)
        del request.block_ids[:]
        request.num_computed_tokens = 0

    def _release(self, blocks: list[int], last_step: int) -> None:
        if last_step > self._completed_step:
            self._retired.append((last_step, blocks))
        else:
            self.blocks.release(blocks)

    def _blocks_for(self, num_positions: int) -> int:
        return -(-num_positions // self.budgets.block_size)

    def _leader_for(self, request: Request, prefix: Prefix, num_cached: int) -> Request | None:
        """A running request that is about to cache this one's next block, rows and all."""
        # If the last wait brought nothing, the caches are too small for another to help.
        if num_cached >= prefix.num_skippable_blocks or num_cached <= self._followed_at.get(request, -1):
            return None
        leader = self._leaders.get(prefix.hash(num_cached))
        if leader is None or not self._prefixes[leader].will_keep(num_cached, prefix.owed_layers(num_cached)):
            return None
        self._followed_at[request] = num_cached
        return leader

    def _lead(self, request: Request, prefix: Prefix, num_cached: int) -> None:
        indices = range(num_cached, request.num_prompt_tokens // self.budgets.block_size)
        if indices:
            self._led_hashes[request] = [prefix.hash(index) for index in indices]
            self._leaders.update(dict.fromkeys(self._led_hashes[request], request))

    def _stop_leading(self, request: Request) -> None:
        for block_hash in self._led_hashes.pop(request, ()):
            if self._leaders.get(block_hash) is request:
                del self._leaders[block_hash]
        self.waiting.release_followers(request)
