"""Small work passes large work, large work still gets done, and a failure stays with its request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from padwise.runtime.pooling.runner import PooledOutput
from padwise.server.batchers.dynamic import DynamicBatcher
from padwise.server.fair_queue import FairQueue
from padwise.server.metrics import Metrics
from padwise.server.wire.pooling import Input


@pytest.mark.parametrize("done", [0, 1, 50, 90])
def test_a_small_item_passes_any_number_of_large_ones(done):
    queue = FairQueue()
    for _ in range(100):
        queue.put("large", 10_000)
    for _ in range(done):
        queue.pop()
    queue.put("small", 10)
    assert queue.pop() == "small"


def test_small_items_do_not_starve_a_large_one():
    queue, order = FairQueue(), []
    queue.put("large", 1000)
    for _ in range(250):
        queue.put("small", 10)
        order.append(queue.pop())
    assert "large" in order[50:]


def batched(run, *requests):
    """Each request is a list of ids, and each of those an input of 10 tokens."""

    async def all_of():
        batcher = DynamicBatcher(run, ThreadPoolExecutor(1), Metrics(), 40, 0)
        tasks = []
        for ids in requests:
            inputs = [Input(np.full(10, each, np.uint32), None) for each in ids]
            tasks.append(asyncio.create_task(batcher.vectors(inputs, "input")))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(all_of())


def test_a_short_request_to_embed_passes_long_ones():
    order = []

    def run(records):
        order.extend(each.input_ids[0] for each in records)
        return [PooledOutput(each.input_ids[0]) for each in records]

    requests = [list(range(100)), list(range(100, 200)), [200]]
    assert batched(run, *requests) == requests
    assert order.index(200) <= 8


def test_an_input_that_fails_is_named_and_fails_no_other():
    def run(records):
        if any(each.input_ids[0] == 3 for each in records):
            raise MemoryError("out of memory")
        return [PooledOutput(each.input_ids[0]) for each in records]

    first, failed, last = batched(run, [1], [2, 3], [4])
    assert (first, last) == ([1], [4])
    assert str(failed) == "input[1] failed: the model raised MemoryError: out of memory."
