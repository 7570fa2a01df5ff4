import weakref

import numpy as np

from scheduling.delivery.chunks import CHUNK_BYTES, POSITION_BYTES, ChunkBatch
from scheduling.delivery.outbox import STALL_SECONDS, Channel, Outbox


def affordable(outbox, channel, row_bytes):
    return outbox.credit.affordable_rows(np.array([channel.window.slot]), np.array([row_bytes])).item()


def put(outbox, channel, text=""):
    outbox.put([channel], ChunkBatch.of_one({}, text=text))


def test_credit_is_the_least_of_window_share_and_total():
    outbox = Outbox(window_bytes=400, total_bytes=1000)
    share = outbox.new_share()
    first, second = Channel(outbox, share), Channel(outbox, share)
    assert affordable(outbox, first, 10) == 40
    first.charge(400)
    assert (affordable(outbox, first, 10), affordable(outbox, second, 10)) == (0, 10)
    Channel(outbox, outbox.new_share()).charge(550)
    assert affordable(outbox, second, 10) == 5


def test_readers_of_one_step_share_their_clients_credit_in_order():
    outbox = Outbox(window_bytes=400, total_bytes=1000)
    share = outbox.new_share()
    windows = np.array([Channel(outbox, share).window.slot for _ in range(3)])
    assert outbox.credit.affordable_rows(windows, np.full(3, 10), np.full(3, 30)).tolist() == [40, 20, 1]


def test_an_empty_window_admits_one_row_of_any_size():
    outbox = Outbox(window_bytes=10, total_bytes=20)
    channel = Channel(outbox, outbox.new_share())
    assert affordable(outbox, channel, 1000) == 1
    channel.charge(1000)
    assert affordable(outbox, channel, 1000) == 0


def test_chunks_are_kept_until_acknowledged():
    outbox = Outbox(10_000, 100_000)
    channel = Channel(outbox, outbox.new_share())
    for text in "abc":
        put(outbox, channel, text)
    for count in (1, 1, 0, -5):
        channel.acknowledge(count)
    assert outbox.total.used == 2 * CHUNK_BYTES
    again = [[(seq, *chunk.texts) for _, seq, chunk in outbox.resend({channel: first})] for first in (1, 2, 3)]
    assert again == [[(1, "b"), (2, "c")], [(2, "c")], []]
    channel.acknowledge(99)
    assert outbox.total.used == 0


def test_a_stalled_stream_keeps_its_own_rows_of_a_step_and_no_others(monkeypatch):
    monkeypatch.setattr("scheduling.delivery.outbox._SLACK_BYTES", 0)
    outbox = Outbox(10_000, 100_000)
    channels = [Channel(outbox, outbox.new_share()) for _ in range(4)]
    rows = np.arange(8, dtype=np.float32).reshape(1, 4, 2).copy()
    outbox.put(channels, ChunkBatch([[]] * 4, [""] * 4, [[0]] * 4, [0] * 4, [0, 1, 2, 3], [rows]))
    whole = weakref.ref(rows)
    del rows
    for index in (0, 1, 3):
        channels[index].acknowledge(1)
    outbox.compact()
    ((_, _, kept),) = outbox.resend({channels[2]: 0})
    assert (whole(), kept.rows(0).tolist()) == (None, [[[4, 5]]])
    assert outbox.total.used == CHUNK_BYTES + POSITION_BYTES + 8


def test_a_full_total_evicts_the_longest_stalled_and_no_one_who_reads():
    now = 0.0
    outbox = Outbox(1000, 6 * CHUNK_BYTES - 300, clock=lambda: now)
    reading, oldest, newer = (Channel(outbox, outbox.new_share()) for _ in range(3))
    for channel in (reading, oldest, newer):
        now += 0.1
        put(outbox, channel)
        put(outbox, channel)
    assert not list(outbox.evictions())
    now += STALL_SECONDS + 1
    reading.acknowledge(1)
    evicted = []
    for channel in outbox.evictions():
        evicted.append(channel)
        channel.close()
    assert evicted == [oldest]
