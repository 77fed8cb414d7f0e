"""Runs jobs on new threads. An executor would refuse them in a server whose main thread has returned."""

from collections import deque
from collections.abc import Callable, Iterable
from threading import Thread
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_threads(work: Callable[[Job], Result], jobs: Iterable[Job], most: int) -> list[Result]:
    """Runs `work` on each job, on up to `most` threads, and returns the results in the jobs' order.

    After a failure or an interrupt, no further job starts. If several fail, the earliest job's exception is raised.
    """
    waiting = deque(enumerate(jobs))
    results: dict[int, Result] = {}
    failures: dict[int, BaseException] = {}

    def drain() -> None:
        while not failures:
            try:
                place, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = work(job)
            except BaseException as failure:
                failures[place] = failure

    threads = [Thread(target=drain) for _ in range(min(most, len(waiting)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures[min(failures)]
    return [results[place] for place in sorted(results)]
