from scheduling.outbox import STALL_SECONDS, Outbox


def test_credit_is_the_least_of_window_share_and_total():
    outbox = Outbox(window_bytes=400, total_bytes=1000)
    share = outbox.new_share()
    first, second = outbox.open(share), outbox.open(share)
    assert first.credit(10) == 40
    first.put("chunk", 400)
    assert (first.credit(10), second.credit(10)) == (0, 10)
    outbox.open(outbox.new_share()).put("chunk", 550)
    assert second.credit(10) == 5


def test_an_empty_window_admits_one_row_of_any_size():
    outbox = Outbox(window_bytes=10, total_bytes=20)
    channel = outbox.open(outbox.new_share())
    assert channel.credit(1000) == 1
    channel.put("chunk", 1000)
    assert channel.credit(1000) == 0


def test_chunks_are_kept_until_acknowledged():
    outbox = Outbox(100, 1000)
    channel = outbox.open(outbox.new_share())
    for chunk in "abc":
        channel.put(chunk, 10)
    for count in (1, 1, 0, -5):
        channel.acknowledge(count)
    assert outbox.buffered_bytes == 20
    assert [channel.chunks_from(seq) for seq in range(5)] == [None, ["b", "c"], ["c"], [], None]
    channel.acknowledge(99)
    assert outbox.buffered_bytes == 0


def test_a_full_total_evicts_the_longest_stalled_and_no_one_who_reads():
    now = 0.0
    outbox = Outbox(400, 1000, clock=lambda: now)
    reading, oldest, newer = (outbox.open(outbox.new_share()) for _ in range(3))
    for channel in (reading, oldest, newer):
        now += 0.1
        channel.put("first", 1)
        channel.put("second", 330)
    assert not list(outbox.evictions())
    now += STALL_SECONDS + 1
    reading.acknowledge(1)
    evicted = []
    for channel in outbox.evictions():
        evicted.append(channel)
        outbox.close(channel)
    assert evicted == [oldest]
