"""Threads that tenants take turns on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from scheduling.fair_queue import FairQueue
from scheduling.tenants import Tenant

Value = TypeVar("Value")


class FairPool:
    def __init__(self, num_threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._jobs: FairQueue[tuple[Callable[[], Any], Future[Any]]] = FairQueue()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], Value], tenant: Tenant, priority: int = 0, cost: float = 1) -> Future[Value]:
        future: Future[Value] = Future()
        with self._lock:
            self._jobs.put((work, future), tenant, priority, cost)
        self._threads.submit(self._run_next)
        return future

    def close(self) -> None:
        """What has not begun is cancelled."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            unbegun = [self._jobs.pop() for _ in range(len(self._jobs))]
        for _, future in unbegun:
            future.cancel()

    def _run_next(self) -> None:
        with self._lock:
            if not self._jobs:  # it was closed
                return
            work, future = self._jobs.pop()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
