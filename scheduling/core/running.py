"""The requests that run, and the blocks that they hold: admission, growth and preemption, one request at a time."""

from collections.abc import Sequence

import msgspec
import numpy as np

from scheduling.cache.blocks import BlockPool, BlockTables
from scheduling.cache.prefix import Prefix
from scheduling.cache.snapshots import RecurrentConfig, SnapshotPool
from scheduling.core.victims import may_displace, victim_of_shortage
from scheduling.core.waiting import WaitingQueue
from scheduling.request import RequestState, RequestTable


class SchedulerConfig(msgspec.Struct, frozen=True, kw_only=True):
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    num_state_blocks: int = 0  # of the state cache: each holds one plane's rows for one block's positions
    state_block_bytes: int = 0
    recurrent: RecurrentConfig | None = None
    max_guesses: int = 0  # that a request's span may carry
    max_run_rows: int = 0  # that a step may have past its budget, to finish a run of positions that see one another
    causal: bool = True  # if not, a row depends on later ones: prompts run whole, and share nothing

    def __post_init__(self) -> None:
        if self.recurrent and self.max_guesses:
            raise ValueError("a recurrent state can't be rolled back past a rejected guess")

    @property
    def num_recurrent_states(self) -> int:
        return self.max_num_seqs + self.recurrent.max_snapshots(self.block_size) if self.recurrent else 0


class RunningSet:
    def __init__(self, config: SchedulerConfig, table: RequestTable) -> None:
        self.kv_blocks = BlockPool(config.num_blocks)
        self.state_blocks = BlockPool(config.num_state_blocks)
        self.snapshots = config.recurrent and SnapshotPool(config.recurrent, config.block_size, config.max_num_seqs)
        self.block_tables = BlockTables(config.max_num_seqs)
        self.waiting = WaitingQueue(table.tenants)
        self.prefixes: dict[RequestState, Prefix] = {}  # of the waiting ones too
        self.slots = np.zeros(0, np.int64)  # in order of admission. Replaced on every change, never written to
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self._config = config
        self._table = table
        self._members: set[RequestState] = set()
        self._completed_step = -1
        self._retired: list[tuple[int, list[int]]] = []  # blocks given up, and the step that still uses them
        self._leaders: dict[bytes, RequestState] = {}  # who is computing each prompt block
        self._led_hashes: dict[RequestState, list[bytes]] = {}
        self._followed_at: dict[RequestState, int] = {}

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, request: RequestState) -> bool:
        return request in self._members

    def add(self, request: RequestState) -> None:
        self.prefixes[request] = Prefix(
            request, self._table, self._config.block_size, self.kv_blocks, self.state_blocks, self.snapshots
        )
        self.waiting.add(request)

    def remove(self, request: RequestState) -> None:
        if request in self:
            self._vacate(request)
        self.waiting.remove(request)
        self.prefixes.pop(request, None)
        self._followed_at.pop(request, None)

    def blocks_of(self, request: RequestState) -> np.ndarray:
        return self.block_tables[self._table.running_index.item(request.slot)]

    def capacities(self, slots: np.ndarray) -> np.ndarray:
        """How many positions each of these requests' blocks hold."""
        return self.block_tables.lengths[self._table.running_index[slots]] * self._config.block_size

    def first_in_line(self, among: np.ndarray | None = None) -> RequestState | None:
        """Of all the tenants that are queued, or of those flagged in `among`."""
        tenants = self._table.tenants
        among = tenants.is_queued if among is None else tenants.is_queued & among
        tenant_slot = tenants.first_in_line(self._table.tenant_slot[self.slots], among)
        return None if tenant_slot is None else self.waiting.first(tenant_slot)

    def may_get_a_slot(self) -> np.ndarray:
        """For each tenant, whether a slot is free, or it may take another's."""
        if self._is_full and not self._parked_victim():
            return may_displace(self._table, self.slots, np.ones(len(self.slots)), 1)[0]
        return np.ones_like(self._table.tenants.is_queued)

    def admit(self, request: RequestState, *, overtakes: bool = False) -> bool:
        """Start a request, or set it aside. False if it has to wait for room.

        One that `overtakes` a request that didn't fit runs only until its blocks would let the first in line start.
        """
        table = self._table
        if (overtakes and not self._may_overtake(request)) or (self._is_full and not self._victim_for(request)):
            return False
        if blocked := [each for each in request.readers if each.is_blocked()]:
            blocked[0].channel.note_blocked()
            self.waiting.park(request, blocked[0].channel)
            return True
        prefix, slot = self.prefixes[request], request.slot
        cached, states = prefix.find()
        if leader := self._leader_for(request, prefix, len(cached)):
            self.waiting.follow(request, leader)
            return True
        # Blocks for the whole input, so that a prompt is never started only to be preempted by its own growth.
        needed = self._blocks_for(min(table.num_known_tokens[slot], table.end_position[slot])) - len(cached)
        if table.last_step[slot] > self._completed_step or not self._make_room(request, needed, cached, overtakes):
            return False
        self.waiting.remove(request)
        table.num_computed_tokens[slot] = prefix.take(cached, states)
        table.num_cached_tokens[slot] = num_cached = len(cached) * self._config.block_size
        table.running_index[slot] = row = self.block_tables.open()
        table.is_parked[slot], table.has_overtaken[slot] = False, overtakes
        self.block_tables.extend(row, cached + self.kv_blocks.allocate(needed))
        self.num_cached_tokens += num_cached
        self._members.add(request)
        self.slots = np.append(self.slots, slot)
        self._lead(request, prefix, len(cached))
        request.on_admitted()
        return True

    def grow(self, request: RequestState, num_positions: int, *, may_preempt: bool) -> bool:
        """Give a running request blocks for this many positions. False if there is no room."""
        row = self._table.running_index.item(request.slot)  # numpy's own scalars are several times slower
        needed = self._blocks_for(num_positions) - self.block_tables.lengths.item(row)
        while not self.kv_blocks.can_allocate(needed):
            if self._retired or not may_preempt:
                return False  # blocks come back with the step in flight, so no one else need lose theirs
            victim = self._parked_victim() or victim_of_shortage(self._table, self.slots, self.capacities(self.slots))
            self._preempt(victim)
            if victim is request:
                return False
        self.block_tables.extend(row, self.kv_blocks.allocate(needed))
        return True

    def stop_leading(self, request: RequestState) -> None:
        for block_hash in self._led_hashes.pop(request, ()):
            if self._leaders.get(block_hash) is request:
                del self._leaders[block_hash]
        self.waiting.release_followers(request)

    def note_completed(self, step: int) -> None:
        self._completed_step = step
        retired, self._retired = self._retired, []
        for last_step, blocks in retired:
            self._release(blocks, last_step)

    @property
    def _is_full(self) -> bool:
        return len(self) >= self._config.max_num_seqs

    def _may_overtake(self, request: RequestState) -> bool:
        """Only once, and for a tenant that is well short of its part of the blocks. Busy ones keep to their turns."""
        table = self._table
        num_held = self.capacities(self.slots[table.tenant_slot[self.slots] == request.tenant_slot]).sum()
        part = table.tenants.parts_of(self._config.num_blocks * self._config.block_size)[request.tenant_slot]
        return bool(table.last_step[request.slot] < 0 and num_held < part / 2)

    def _make_room(self, request: RequestState, num_blocks: int, cached: Sequence[int], overtakes: bool) -> bool:
        while self._is_full or not self.kv_blocks.can_allocate(num_blocks, cached):
            victim = self._victim_for(request, None if self._is_full else num_blocks + len(cached))
            if victim is None and not (overtakes or self._retired):
                victim = self._overtaker_in_the_way(num_blocks, cached)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _victim_for(self, newcomer: RequestState, num_blocks: int | None = None) -> RequestState | None:
        """Who gives up a slot, or else blocks: a parked request, or one of a tenant that holds more than its part."""
        if (parked := self._parked_victim()) or len(self._table.tenants) == 1 or not len(self):
            return parked
        if num_blocks is None:
            held, wanted = np.ones(len(self.slots)), 1
        elif self._retired:  # blocks come back with the step in flight
            return None
        else:
            held, wanted = self.capacities(self.slots), num_blocks * self._config.block_size
        may, victim = may_displace(self._table, self.slots, held, wanted)
        return victim if may[newcomer.tenant_slot] else None

    def _overtaker_in_the_way(self, num_blocks: int, cached: Sequence[int]) -> RequestState | None:
        """The latest, if there would be room without them all."""
        overtakers = self.slots[self._table.has_overtaken[self.slots]]
        num_held = int(self.capacities(overtakers).sum()) // self._config.block_size
        is_enough = num_held and self.kv_blocks.can_allocate(num_blocks - num_held, cached)
        return self._table.member[overtakers[-1]] if is_enough else None

    def _parked_victim(self) -> RequestState | None:
        table, slots = self._table, self.slots
        idle = slots[table.is_parked[slots] & (table.last_step[slots] <= self._completed_step)]
        return table.member[idle[-1]] if len(idle) else None

    def _preempt(self, request: RequestState) -> None:
        is_starved = self._table.num_computed_tokens[request.slot] >= self._table.num_fed[request.slot]
        (self.waiting.hold if is_starved else self.waiting.add)(request)
        self._vacate(request)
        self.num_preemptions += 1

    def _vacate(self, request: RequestState) -> None:
        self._members.remove(request)
        self.slots = self.slots[self.slots != request.slot]
        self.prefixes[request].release()
        self.stop_leading(request)
        blocks = self.block_tables.close(self._table.running_index[request.slot])
        self._release(blocks, self._table.last_step[request.slot])

    def _release(self, blocks: list[int], last_step: int) -> None:
        if last_step > self._completed_step:
            self._retired.append((last_step, blocks))
        else:
            self.kv_blocks.release(blocks)

    def _blocks_for(self, num_positions: int) -> int:
        return -(-int(num_positions) // self._config.block_size)

    def _leader_for(self, request: RequestState, prefix: Prefix, num_cached: int) -> RequestState | None:
        """A running request that is about to cache this one's next block, rows and all."""
        # If the last wait brought nothing, the caches are too small for another to help.
        if num_cached >= prefix.num_skippable_blocks or num_cached <= self._followed_at.get(request, -1):
            return None
        leader = self._leaders.get(prefix.hash(num_cached))
        if leader is None or not self.prefixes[leader].will_keep(num_cached, prefix.owed_planes(num_cached)):
            return None
        if points := self.prefixes[leader].resume_points:
            indices = range(num_cached, prefix.num_skippable_blocks)
            num_shared = next((at for at in indices if self._leaders.get(prefix.hash(at)) is not leader), indices.stop)
            if not points.promise(num_shared):
                return None
        self._followed_at[request] = num_cached
        return leader

    def _lead(self, request: RequestState, prefix: Prefix, num_cached: int) -> None:
        indices = range(num_cached, request.num_prompt_tokens // self._config.block_size)
        if indices:
            self._led_hashes[request] = [prefix.hash(index) for index in indices]
            self._leaders.update(dict.fromkeys(self._led_hashes[request], request))
