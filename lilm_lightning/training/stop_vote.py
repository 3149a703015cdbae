"""How the ranks learn that one of them wants to stop, at no cost to a step."""

import time
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _get_default_store

_SECONDS_TO_JOIN_IN = 3


class StopVote:
    """One more number in the reduction that sums a step's loss over the ranks."""

    def __init__(self) -> None:
        self.wants_to_stop: Callable[[], bool] = bool
        self._totals: deque[tuple[Tensor, torch.Event | None]] = deque(maxlen=2)

    def __reduce__(self) -> tuple[type["StopVote"], tuple[()]]:
        """A copy of the module, as WeightAveraging makes, takes no part in the run."""
        return StopVote, ()

    def cast(self, device: torch.device) -> Tensor:
        return torch.full((1,), float(self.wants_to_stop()), dtype=torch.float32, device=device)

    def count(self, total: Tensor) -> None:
        """Takes the sum of all ranks' votes."""
        if total.device.type != "cuda":
            self._totals.append((total, None))
            return
        # torch keeps freed pinned memory, so this allocates in the first steps only.
        on_host = torch.empty_like(total, device="cpu", pin_memory=True)
        on_host.copy_(total, non_blocking=True)
        copied = torch.Event(total.device)
        copied.record()
        self._totals.append((on_host, copied))

    def carried(self) -> bool:
        """The same on every rank. On CUDA it is the step before's, so the device stays busy."""
        if not self._totals:
            return False
        total, copied = self._totals[-1]
        if copied is not None:
            if len(self._totals) < 2:
                return False
            total, copied = self._totals[0]
            assert copied is not None
            copied.synchronize()
        return bool(total)


def all_ranks_come_to(place: str) -> bool:
    """Within a few seconds. It uses no collective, as the others may have gone on to train."""
    if not dist.is_initialized():
        return True
    store, key, ranks = _get_default_store(), f"lilm/{place}", dist.get_world_size()
    arrived, deadline = store.add(key, 1), time.monotonic() + _SECONDS_TO_JOIN_IN
    while arrived < ranks and time.monotonic() < deadline:
        time.sleep(0.01)
        arrived = store.add(key, 0)
    # The first answer stands for every rank, also for one that comes late.
    return store.compare_set(f"{key}/all", "", str(arrived == ranks)) == b"True"
