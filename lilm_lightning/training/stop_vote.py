"""How the ranks learn that one of them wants to stop, at no cost to a step."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor


class StopVote:
    """One more number in the reduction that sums a step's loss over the ranks."""

    def __init__(self) -> None:
        self.wants_to_stop: Callable[[], bool] = bool
        self._totals: deque[tuple[Tensor, torch.Event | None]] = deque(maxlen=2)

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
