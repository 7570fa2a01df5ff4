"""Divides a step's budget of rows among requests that want more than it."""

import numpy as np

from scheduling.request import RequestTable
from scheduling.table import starts_of


def within_budget(
    table: RequestTable, slots: np.ndarray, num_rows: np.ndarray, row_costs: np.ndarray, budget: int, *, whole: bool
) -> np.ndarray:
    """The tenant that is furthest behind goes first, and its requests go by priority and then as `slots` has them.

    Each request gets one row, and then the rest. With `whole`, each gets all of its rows or none.
    """
    if num_rows @ row_costs <= budget:
        return num_rows
    tenant_slots = table.tenant_slot[slots]
    order = np.lexsort((table.priority[slots], tenant_slots, table.tenants.served[tenant_slots]))
    wanted, costs, given = num_rows[order], row_costs[order], np.empty_like(num_rows)
    if whole:
        given[order] = wanted * (wanted.cumsum() <= budget)
        return given
    least = np.minimum(wanted, 1)
    if len(table.tenants) > 1:  # or others' single rows could leave a prompt one row a step
        lead, weights = (wanted > 1).argmax(), table.tenants.weight
        part = budget * weights[tenant_slots[order[lead]]] / weights[np.unique(tenant_slots)].sum()
        least[lead] = min(wanted[lead], max(1, part // costs[lead]))
    first = np.clip(np.ceil((budget - starts_of(least * costs)) / costs), 0, least)
    more = (wanted - least) * (first > 0)
    given[order] = first + np.clip((budget - first @ costs - starts_of(more * costs)) // costs, 0, more)
    return given
