"""Who is preempted: the least urgent request of the tenant that holds the most for its weight.

`slots` are the running requests, and `held` is what each has of whatever has run short.
"""

import numpy as np

from scheduling.request import RequestState, RequestTable


def may_displace(
    table: RequestTable, slots: np.ndarray, held: np.ndarray, wanted: int
) -> tuple[np.ndarray, RequestState]:
    """For each tenant, whether its newcomer may take the place of the victim; and that victim.

    The victim's tenant must go on holding as much as the newcomer's will, or the two would take turns for ever.
    """
    totals, weights = table.tenants.totals(table.tenant_slot[slots], held), table.tenants.weight
    index = _least_urgent(table, slots, totals[table.tenant_slot[slots]])
    other = table.tenant_slot[slots[index]]
    return (totals[other] - held[index]) * weights >= (totals + wanted) * weights[other], table.member[slots[index]]


def victim_of_shortage(table: RequestTable, slots: np.ndarray, held: np.ndarray) -> RequestState:
    """The oldest request keeps its blocks if it is its tenant's only one, so that a long one isn't started for ever."""
    tenant_slots, oldest = table.tenant_slot[slots], table.serial[slots].argmin()
    totals = table.tenants.totals(tenant_slots, held)[tenant_slots]
    if np.count_nonzero(tenant_slots == tenant_slots[oldest]) == 1:
        totals[oldest] = -1
    victim: RequestState = table.member[slots[_least_urgent(table, slots, totals)]]
    return victim


def _least_urgent(table: RequestTable, slots: np.ndarray, tenant_totals: np.ndarray) -> int:
    """Its index in `slots`."""
    loads = tenant_totals / table.tenants.weight[table.tenant_slot[slots]]
    heaviest = (loads == loads.max()).nonzero()[0]
    return int(heaviest[np.lexsort((table.serial[slots[heaviest]], table.priority[slots[heaviest]]))[-1]])
