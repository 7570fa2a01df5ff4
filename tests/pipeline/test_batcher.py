import asyncio

from omni.pipeline import Batcher


def test_ready_items_share_batches_and_a_withdrawn_one_is_left_out():
    batches = []

    def work(items):
        batches.append(items)
        return [ValueError("three") if item == 3 else -item for item in items]

    async def main():
        batcher = Batcher(work, max_size=3)
        tasks = [asyncio.create_task(batcher.submit(item)) for item in range(6)]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert list(map(str, asyncio.run(main()))) == ["0", "-2", "three", "-4", "-5"]
    assert batches == [[0, 2, 3], [4, 5]]


def test_batch_that_fails_fails_only_its_own_items():
    async def main():
        batcher = Batcher(lambda items: items[:1], max_size=2)
        return await asyncio.gather(*map(batcher.submit, "abc"), return_exceptions=True)

    assert list(map(str, asyncio.run(main()))) == ["a batch of 2 items gave 1 values"] * 2 + ["c"]
