"""Read the next batches in threads, while the model works on this one.

On NFS or Lustre each row waits for the server, and one reader can take longer than the step. So
several batches are read at once. Each has a thread of its own, which ends with that batch.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

BATCHES_AHEAD = 8
THREAD_NAME = "lilm-read-ahead"
#: A read from a dead server may never return, and must not keep a run from ending.
_SECONDS_TO_FINISH = 5.0


def read_ahead(read: Callable[[Key], Value], keys: Iterable[Key]) -> Generator[Value, None, None]:
    """Yield `read(key)` for each key in order. An error is raised when its turn comes."""
    pending: deque[tuple[Thread, Future[Value]]] = deque()

    def work(key: Key, result: Future[Value]) -> None:
        try:
            result.set_result(read(key))
        except BaseException as error:
            result.set_exception(error)

    def oldest() -> Value:
        pending[0][0].join()
        return pending.popleft()[1].result()

    try:
        for key in keys:
            result: Future[Value] = Future()
            # Not a ThreadPoolExecutor, whose threads Python waits for at exit however long.
            thread = Thread(target=work, args=(key, result), name=THREAD_NAME, daemon=True)
            thread.start()
            pending.append((thread, result))
            if len(pending) > BATCHES_AHEAD:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for thread, _ in pending:
            thread.join(deadline - time.monotonic())
