"""Who starts when, with a share of 100 bytes and rows of one byte."""

import random
from types import SimpleNamespace

import pytest

from omni.backends.sglang.admission import Admission
from omni.options.sampling import Sampling
from scheduling.delivery.chunks import ChunkBatch
from scheduling.delivery.outbox import STALL_SECONDS, Channel, Outbox
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.request import RequestState, RequestTable

ONE_BYTE = SimpleNamespace(**RowFormat()._asdict(), row_bytes=1)


@pytest.fixture(autouse=True)
def free_chunks(monkeypatch):
    monkeypatch.setattr("scheduling.delivery.chunks.CHUNK_BYTES", 0)


class Gate:
    def __init__(self):
        self.now = 0
        self.outbox = Outbox(200, 200, lambda: self.now)
        self.table = RequestTable(self.outbox.credit)
        self.admission, self.share = Admission(self.outbox, self.table, 500), self.outbox.new_share()

    def reader(self, size, share):
        return Reader(Channel(self.outbox, share), ONE_BYTE, range(size))

    def add(self, size, watchers=()):
        request = RequestState("", [0] * 200, 0, [self.reader(size, self.share), *watchers])
        self.table.add(request)
        self.failures = [reader for reader, _ in self.admission.add(request, Sampling(max_tokens=0))]
        return request

    def put(self, channel, size):
        self.outbox.put([channel], ChunkBatch.of_one({"stage": ""}, text="x" * size))

    def admit(self):
        admitted = [request for request, _ in self.admission.admit([])]
        for reader in self.admission.probes().readers:
            self.put(reader.channel, 0)
        return admitted

    def stall(self, request):
        self.put(request.readers[0].channel, 0)
        self.now += STALL_SECONDS

    def take_chunks(self, request, number):
        request.readers[0].channel.acknowledge(number)

    def read(self, request):
        self.table.remove(request)
        self.take_chunks(request, 1000)
        self.admission.remove(request)


def test_requests_that_fit_pass_one_that_waits_behind_a_stalled_reader_but_leave_it_room():
    gate = Gate()
    stalled, large = gate.add(50), gate.add(70)
    assert gate.admit() == [stalled]
    for _ in range(10):
        small, plain = gate.add(20), gate.add(0)
        assert gate.admit() == [small, plain]
        gate.read(small)
    first, second = gate.add(20), gate.add(20)
    assert (gate.admit(), gate.admission.num_parked) == ([first], 2)
    gate.read(stalled)
    assert gate.admit() == [large]
    gate.read(large)
    assert gate.admit() == [second]


def test_only_a_request_whose_reader_waits_for_it_starts_beside_a_stalled_stream():
    gate = Gate()
    stalled, unread, merged, awaited = (gate.add(80) for _ in range(4))
    assert gate.admit() == [stalled]
    gate.stall(stalled)
    assert gate.admit() == []
    gate.take_chunks(merged, 1)
    gate.take_chunks(awaited, 2)
    assert gate.admit() == [awaited]
    gate.read(awaited)
    assert gate.admit() == []
    gate.read(stalled)
    assert gate.admit() == [unread]


def test_awaited_requests_keep_their_order_and_together_stay_within_the_share():
    gate = Gate()
    stalled, *awaited = (gate.add(size) for size in (90, 60, 70, 35))
    assert gate.admit() == [stalled]
    gate.stall(stalled)
    gate.admit()
    for request in awaited:
        gate.take_chunks(request, 2)
    for request in awaited:
        assert gate.admit() == [request]
        gate.read(request)


def test_request_that_reserves_nothing_starts_though_the_share_is_overfull():
    gate = Gate()
    gate.put(Channel(gate.outbox, gate.share), 110)
    gate.add(1)
    plain = gate.add(0)
    assert gate.admit() == [plain]


@pytest.mark.parametrize("seed", range(100))
def test_client_that_reads_in_order_never_waits_for_a_later_request(seed):
    rng, gate = random.Random(seed), Gate()
    unread, started, token_bytes = [], set(), {}
    for _ in range(30):
        unread += [gate.add(rng.choice([0, 5, 20, 45, 70, 100])) for _ in range(rng.randint(1, 3))]
        for request in gate.admit():
            started.add(request)
            token_bytes[request] = 1
            gate.put(request.readers[0].channel, 1)
        assert gate.share.used - sum(token_bytes.values()) <= 100
        assert unread[0] in started
        del token_bytes[unread[0]]
        gate.read(unread.pop(0))


@pytest.mark.parametrize(
    ("sizes", "same_client", "failing"), [([101, 100], False, [0]), ([50, 40], True, [0]), ([90, 90], False, [1])]
)
def test_watcher_that_could_never_fit_is_failed(sizes, same_client, failing):
    gate = Gate()
    watchers = [gate.reader(size, gate.share if same_client else gate.outbox.new_share()) for size in sizes]
    request = gate.add(60, watchers)
    assert [watchers.index(each) for each in gate.failures] == failing
    gate.table.close_reader(request, gate.failures[0])
    assert gate.admit() == [request]
