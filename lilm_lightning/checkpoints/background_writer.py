"""Writing a checkpoint while training goes on."""

import copy
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


class HostCopy:
    """Holds one checkpoint in host memory. The next one reuses its buffers."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._used = 0

    def restart(self) -> None:
        """Start to reuse the buffers, once the previous checkpoint has been written."""
        self._used = 0

    def of_tensor(self, tensor: Tensor) -> Tensor:
        old = self._buffers[self._used : self._used + 1]
        if old and (old[0].shape, old[0].dtype) == (tensor.shape, tensor.dtype):
            buffer = old[0]
        else:
            pinned = tensor.is_cuda
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
            self._buffers[self._used : self._used + 1] = [buffer]
        self._used += 1
        return buffer.copy_(tensor.detach())

    def of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return a copy that shares nothing with the training, not even a callback's lists."""
        copies = {id(buffer): buffer for buffer in self._buffers[: self._used]}
        tied: dict[tuple[object, ...], Tensor] = {}

        def take(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies and tensor.layout == torch.strided:
                view = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if view not in tied:
                    tied[view] = self.of_tensor(tensor)
                copies[id(tensor)] = tied[view]
            return tensor

        apply_to_collection(checkpoint, Tensor, take)
        return copy.deepcopy(checkpoint, copies)


class BackgroundWriter:
    """Does its jobs one at a time and in order. After a failure it does no more."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._last: list[futures.Future[None]] = []

    def submit(self, job: Callable[[], object]) -> None:
        def work(earlier: list[futures.Future[None]]) -> None:
            futures.wait(earlier)
            try:
                if self.failure is None:
                    job()
            except Exception as error:
                self.failure = error

        # The thread ends with its job. One that stayed would keep its OpenMP team, and so stop
        # the training's threads from spinning: see threads.py.
        thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._last = [thread.submit(work, self._last)]
        thread.shutdown(wait=False)

    def wait(self, seconds: float | None = None) -> None:
        futures.wait(self._last, seconds)

    def finish(self, seconds: float | None = None) -> None:
        self.wait(seconds)
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure
