"""Continuous batching. There is no prefill or decode phase: a request has computed n of its m positions, and each
step hands out a token budget, running requests first."""

import math
from typing import NamedTuple

import numpy as np

from scheduling.batch import StepResult
from scheduling.core.budget import within_budget
from scheduling.core.planner import Planner, Step
from scheduling.core.running import RunningSet, SchedulerConfig
from scheduling.delivery.credit import CreditTable
from scheduling.request import RequestState, RequestTable
from scheduling.table import indices_of

_RECALL_COST = 1 / 64  # of a row that is only copied from the state cache, against one that is computed
_MOST_PASSED = 4  # tenants whose first request doesn't fit, in one step's search for one that does
_STEPS_A_VERSION = 32  # a change of version copies or repacks weights, and costs a few steps' time


class _Demand(NamedTuple):
    """What each running request could do in the next step, as far as its input and its readers' credit go."""

    slots: np.ndarray
    first_positions: np.ndarray
    num_rows: np.ndarray
    row_costs: np.ndarray


class Scheduler:
    """Every step from `next_step` must go to `complete`, in order. Two may be in flight at once."""

    def __init__(self, config: SchedulerConfig, credit: CreditTable) -> None:
        self.config = config
        self.table = RequestTable(credit)
        self.running = RunningSet(config, self.table)
        self.waiting = self.running.waiting
        self.num_computed_tokens = self.num_guesses = self.num_accepted = 0
        self._planner = Planner(self.table, self.running)
        self._weights_version = self._steps_left_on_version = 0

    @property
    def num_parked(self) -> int:
        return int(self.table.is_parked[self.running.slots].sum()) + self.waiting.num_parked

    def add(self, request: RequestState) -> None:
        if not self.config.causal:
            request.extra_keys = [(0, b"request " + request.request_id.encode())]  # so that it shares no block
        self.table.add(request)
        self.table.num_offered[request.slot] = self.config.max_guesses
        self.running.add(request)

    def feed(self, request: RequestState, num_positions: int) -> None:
        """This many of its positions now have their input."""
        if num_positions > self.table.num_fed[request.slot]:
            self.table.num_fed[request.slot] = num_positions
            self.waiting.resume(request)

    def remove(self, request: RequestState) -> None:
        """Forget a request, wherever it is. Call it before the next `add` for one that the splitter has finished."""
        self.table.remove(request)
        self.running.remove(request)

    def next_step(self, spent: float = 0) -> Step | None:
        """None if nothing can run now. Other work has `spent` some of its budget, but never a request's one row."""
        demand, budget = self._demand(), self.config.max_num_batched_tokens
        if spent:
            budget = min(budget, max(int(budget - spent), math.ceil(demand.row_costs.sum())))
        if self._grow(demand) and self.waiting:
            self._admit(demand, budget)
        if self.running.slots is not demand.slots:  # someone was admitted or preempted
            demand = self._demand()

        num_rows = np.minimum(demand.num_rows, self._room(demand))
        num_rows *= self._has_next_version(demand.slots, num_rows > 0)
        num_rows = within_budget(
            self.table, demand.slots, num_rows, demand.row_costs, budget, whole=not self.config.causal
        )
        if self.config.max_run_rows:
            self._keep_runs_whole(demand, num_rows)
        if not len(chosen := num_rows.nonzero()[0]):
            return None
        slots, first_positions = demand.slots[chosen], demand.first_positions[chosen]
        self.table.tenants.charge(self.table.tenant_slot[demand.slots], num_rows * demand.row_costs)
        step = self._planner.plan(slots, first_positions, num_rows[chosen], self._weights_version)
        self.num_computed_tokens += step.plan.num_rows
        return step

    def complete(self, step: Step, result: StepResult | None) -> list[RequestState]:
        """Account for a step that the splitter has seen, or for None if it failed. Gives the requests that it ended."""
        spans = step.plan.spans
        self.running.note_completed(step.plan.step)
        if result is not None:
            ends = spans.outcome(result).end_positions[: len(step.plan.batch.slots)]
            if self.config.max_guesses:
                self._pass_accepted_guesses(step, result, ends)
            self._publish_blocks(step, result, ends)
        has_left = self.table.serial[spans.slots] != spans.serials
        ended = [request for request in step.requests[has_left] if request in self.running.prefixes]
        for request in ended:
            self.running.remove(request)
        return ended

    def _demand(self) -> _Demand:
        """It also notes who is parked."""
        table, slots = self.table, self.running.slots
        firsts, num_known = table.num_computed_tokens[slots], table.num_known_tokens[slots]
        num_cached, end_positions = table.num_cached_tokens[slots], table.end_position[slots]
        recalls = firsts < num_cached
        num_fed = table.num_fed[slots]
        stops = np.where(recalls, num_cached, np.minimum(np.minimum(num_known, end_positions), num_fed))
        if self.config.max_guesses:
            decodes = (firsts + 1 == num_known) & (firsts >= table.num_prompt_tokens[slots])
            stops += decodes * np.clip(table.max_length[slots] - num_known - 1, 0, table.num_offered[slots])
        is_idle = stops <= firsts  # its last step is in flight, or it waits for input
        stops, is_blocked = table.readers.affordable(*table.readers_of(slots), stops)
        if not self.config.causal:
            stops = np.where(stops > firsts, end_positions, stops)  # past its credit, if need be

        is_parked = np.where(is_idle, firsts >= num_fed, is_blocked)
        for request in table.member[slots[is_parked & ~table.is_parked[slots]]]:
            self.running.stop_leading(request)  # or a slow reader would delay its followers
        table.is_parked[slots] = is_parked
        row_costs = table.row_cost[slots] - recalls * (1 - _RECALL_COST)
        return _Demand(slots, firsts, np.maximum(stops - firsts, 0), row_costs)

    def _grow(self, demand: _Demand) -> bool:
        """Find blocks for the requests that have outgrown theirs. False if some must go without."""
        table, running, has_room = self.table, self.running, True
        stops = demand.first_positions + demand.num_rows
        is_short = stops > running.capacities(demand.slots)
        for request, stop in zip(table.member[demand.slots[is_short]], stops[is_short].tolist(), strict=True):
            if request in running and not running.grow(request, stop, may_preempt=False):
                # Guesses are worth no one's blocks.
                has_room &= running.grow(request, min(stop, table.num_known_tokens[request.slot]), may_preempt=True)
        return has_room

    def _admit(self, demand: _Demand, budget: int) -> None:
        """While the budget has room, beside what is wanted by the newcomer's tenant and by those further behind."""
        table, running, served = self.table, self.running, self.table.tenants.served
        wanted = table.tenants.totals(table.tenant_slot[demand.slots], demand.num_rows * demand.row_costs)
        wanted = wanted.astype(np.float64, copy=False)  # the totals of no requests are integers
        among, num_passed = None, 0
        while request := running.first_in_line(among):
            slot, own = request.slot, request.tenant_slot
            if wanted[own] + wanted @ (served < served[own]) >= budget:
                return
            if not running.admit(request, overtakes=among is not None):
                if len(table.tenants) == 1 or (num_passed := num_passed + 1) > _MOST_PASSED:
                    return
                among = running.may_get_a_slot() if among is None else among
                among[own] = False
            if request not in running:
                continue
            if num_recalled := table.num_cached_tokens[slot] - table.num_computed_tokens[slot]:
                wanted[own] += num_recalled * (table.row_cost[slot] - 1 + _RECALL_COST)
            else:
                wanted[own] += (table.num_known_tokens[slot] - table.num_computed_tokens[slot]) * table.row_cost[slot]

    def _room(self, demand: _Demand) -> np.ndarray:
        """How many more positions each request's blocks hold, up to its next snapshot."""
        limits = self.running.capacities(demand.slots)
        if self.config.recurrent:  # after admission, since one that failed to be admitted may have asked for a snapshot
            limits = np.minimum(limits, self.table.next_snapshot[demand.slots])
        return limits - demand.first_positions

    def _has_next_version(self, slots: np.ndarray, wants_rows: np.ndarray) -> np.ndarray:
        """A step runs on one version of the weights. While requests of several run, each version gets a few steps."""
        versions = self.table.weights_version[slots]
        is_current = versions == self._weights_version
        if not is_current.all() and len(others := versions[wants_rows & ~is_current]):
            self._steps_left_on_version -= 1
            if self._steps_left_on_version <= 0 or not (wants_rows & is_current).any():
                later = others[others > self._weights_version]
                self._weights_version = int(later.min() if len(later) else others.min())
                self._steps_left_on_version = _STEPS_A_VERSION
                is_current = versions == self._weights_version
        return is_current

    def _keep_runs_whole(self, demand: _Demand, num_rows: np.ndarray) -> None:
        """A span that would end inside a run ends before it, or else takes it all, even past its credit."""
        table, spare_rows = self.table, self.config.max_run_rows
        computes = (num_rows > 0) & (demand.first_positions >= table.num_cached_tokens[demand.slots])
        for index in indices_of(table.has_runs[demand.slots] & computes):
            first = int(demand.first_positions[index])
            end = first + int(num_rows[index])
            run = table.member[demand.slots[index]].run_around(end)
            if run.start <= first and run.stop - end <= spare_rows:
                spare_rows -= run.stop - end
                num_rows[index] = run.stop - first
            else:
                num_rows[index] = max(0, run.start - first)

    def _pass_accepted_guesses(self, step: Step, result: StepResult, ends: np.ndarray) -> None:
        """Only now do the computed counts pass guesses, so there is nothing to undo for rejected ones."""
        batch = step.plan.batch
        self.num_guesses += int(batch.num_guesses.sum())
        self.num_accepted += int(sum(result.num_accepted))
        guessed = (batch.num_guesses > 0) & (self.table.serial[batch.slots] == batch.serials)
        self.table.num_computed_tokens[batch.slots[guessed]] = ends[guessed]

    def _publish_blocks(self, step: Step, result: StepResult, ends: np.ndarray) -> None:
        running, size = self.running, self.config.block_size
        has_filled = (ends // size > step.plan.batch.first_positions // size).nonzero()[0]
        for request, end in zip(step.requests[has_filled].tolist(), ends[has_filled].tolist(), strict=True):
            if request in running and request.request_id not in result.errors:
                running.prefixes[request].publish(running.blocks_of(request), end)
                if end // size >= request.num_prompt_tokens // size:
                    running.stop_leading(request)
