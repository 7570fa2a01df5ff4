"""Writes the spans that the scheduler chose into a `Plan`, and advances their requests past them."""

from itertools import count
from typing import NamedTuple

import numpy as np

from scheduling.core.running import RunningSet
from scheduling.delivery.reader_table import Claims
from scheduling.plan import Plan, ScoredRows
from scheduling.request import RequestState, RequestTable
from scheduling.table import indices_of, ranges, starts_of


class Step(NamedTuple):
    """A runner gets only the plan. The rest stays here, for the splitter."""

    plan: Plan
    claims: Claims
    requests: np.ndarray  # the `RequestState` of each span


class Planner:
    def __init__(self, table: RequestTable, running: RunningSet) -> None:
        self._table = table
        self._running = running
        self._steps = count()

    def plan(self, slots: np.ndarray, firsts: np.ndarray, num_rows: np.ndarray, weights_version: int) -> Step:
        table = self._table
        recalls = firsts < table.num_cached_tokens[slots]
        if num_recalls := int(np.count_nonzero(recalls)):
            order = recalls.argsort(kind="stable")
            slots, firsts, num_rows = slots[order], firsts[order], num_rows[order]
        spans = table.spans(slots, firsts, firsts + num_rows, starts_of(num_rows))
        claims, batch = table.claim(spans), spans.head(len(slots) - num_recalls)
        num_rows, num_tokens = num_rows[: len(batch.slots)], table.num_tokens[batch.slots]
        is_pending, running_indices = batch.first_positions == num_tokens, table.running_index[batch.slots]
        plan = Plan(
            step=next(self._steps),
            weights_version=weights_version,
            spans=spans,
            batch=batch,
            token_ids=table.last_token_id[batch.slots].repeat(num_rows),
            positions=ranges(batch.first_positions, num_rows),
            pending_rows=batch.offsets[is_pending],
            pending_sources=table.sample_index[batch.slots[is_pending]],
            block_tables=self._running.block_tables.copy_of(running_indices),
            running_indices=running_indices,
            taps=[tap for tap, _ in claims.to_read()],
        )
        step = Step(plan, claims, table.member[slots])

        # Only a span of a prompt, or one that is computed again, reads more than its request's last token.
        reads_earlier = batch.first_positions < np.maximum(num_tokens - 1, table.num_prompt_tokens[batch.slots])
        for index in indices_of(reads_earlier):
            self._add_input(plan, index, step.requests[index])
        if num_recalls:
            self._add_recalls(step)
        if self._running.snapshots:
            self._add_snapshots(step)
            plan.copies_before = self._running.snapshots.take_copies()

        table.num_computed_tokens[slots] = spans.end_positions - spans.num_guesses
        # How many tokens a span with guesses yields is unknown, so its request waits for the step to be collected.
        table.num_known_tokens[slots] += spans.samples & (spans.num_guesses == 0)
        table.sample_index[slots], table.last_step[slots] = starts_of(spans.samples), plan.step
        return step

    def _add_input(self, plan: Plan, index: int, request: RequestState) -> None:
        first, end, offset = plan.batch.bounds(index)
        plan.token_ids[offset : offset + end - first] = request.token_ids[first:end]
        plan.cache_writes += self._running.prefixes[request].cache_writes(first, end, offset)
        num_scored = min(end + 1, request.num_prompt_tokens)  # a row scores the token after its own
        if request.num_scored_tokens < num_scored:
            start = max(request.origin, request.num_scored_tokens - 1)
            plan.scored.append(ScoredRows(index, start, num_scored - 1 - start, offset + start - first))
            request.num_scored_tokens = num_scored
            if num_scored == request.num_prompt_tokens:
                self._table.row_cost[request.slot] = request.row_cost

    def _add_recalls(self, step: Step) -> None:
        """Point the taps at the state cache, for the spans that follow the batch's."""
        spans, num_computing = step.plan.spans, len(step.plan.batch.slots)
        recalling = range(num_computing, len(spans.slots))
        prefixes = {index: self._running.prefixes[step.requests[index]] for index in recalling}
        for tap, row_format in step.claims.to_read():
            parts = []
            for index, prefix in prefixes.items():
                if len(positions := tap.positions[tap.span_indices == index]):
                    parts.append(prefix.cache_rows(positions, row_format.planes))
            if parts:
                tap.rows, tap.cache_rows = tap.rows[tap.span_indices < num_computing], np.concatenate(parts, axis=1)
        step.claims.share_recalled_rows()
        for index, prefix in prefixes.items():
            if spans.end_positions[index] == self._table.num_cached_tokens[spans.slots[index]]:
                prefix.unpin()

    def _add_snapshots(self, step: Step) -> None:
        table, batch, prefixes = self._table, step.plan.batch, self._running.prefixes
        for index in indices_of(batch.first_positions == table.num_cached_tokens[batch.slots]):
            if points := prefixes[step.requests[index]].resume_points:
                points.restore()
        for index in indices_of(batch.end_positions == table.next_snapshot[batch.slots]):
            if points := prefixes[step.requests[index]].resume_points:
                step.plan.copies_after += points.save()
