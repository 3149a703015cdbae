"""One forward pass of decoding: the ordinary one, and one that a CUDA graph can replay."""

from collections.abc import Callable

import torch
from torch import Tensor

from .cache import Cache, StaticCache
from .layers import project
from .network import LilmModel


@torch.no_grad()
def next_logits(
    model: LilmModel, ids: Tensor, cache: Cache, vocab_size: int | None, mask: Tensor | None = None
) -> Tensor:
    """Add (B, T) tokens to the cache, and give the (B, vocab_size) float32 logits of the next."""

    def read_out(hidden: Tensor, head: Tensor) -> Tensor:
        return project(hidden[:, -1], head[:vocab_size]).float()

    logits: Tensor = model(ids, read_out=read_out, cache=cache, mask=mask)
    return logits


class Steps:
    """Feeds a batch one token a row at a time, after the prompts that `cache` holds."""

    def __init__(self, model: LilmModel, cache: Cache, vocab_size: int | None) -> None:
        self._model, self._cache, self._vocab_size = model, cache, vocab_size

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in this order."""
        self._cache.select(rows)

    def take(self, tokens: Tensor) -> Tensor:
        """Give the logits that follow (B,) tokens."""
        return next_logits(self._model, tokens[:, None], self._cache, self._vocab_size)


def can_replay(model: LilmModel) -> bool:
    """Whether it can take `GraphSteps`. The lookups and a user's code may take any shape."""
    return model.lookups is None and not model.config.has_user_layers


class GraphSteps(Steps):
    """Steps of one shape, which spare a GPU the wait for Python to launch each kernel.

    A finished row stays in the batch and is ignored, since a new shape would need a new graph.
    """

    def __init__(self, model: LilmModel, cache: Cache, rows: int, vocab_size: int | None) -> None:
        device = model.head.weight.device
        super().__init__(model, StaticCache(cache, rows, device), vocab_size)
        self._rows = torch.arange(rows, device=device)
        self._tokens = torch.zeros_like(self._rows)
        self._replay: Callable[[], Tensor] | None = None

    def select(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]

    def take(self, tokens: Tensor) -> Tensor:
        self._tokens.index_copy_(0, self._rows, tokens)
        if self._replay is not None:
            return self._replay()[self._rows]
        # With no reference to self, which would keep the cache alive in a cycle.
        arguments = self._model, self._tokens[:, None], self._cache, self._vocab_size
        logits, self._replay = run_and_record(lambda: next_logits(*arguments), tokens.device)
        return logits[self._rows]


def run_and_record(
    step: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Run a step once. Give its result, and a function that runs it again, on CUDA as a graph."""
    if device.type != "cuda":
        return step(), step
    with torch.cuda.device(device):
        # Libraries set themselves up in the first run, which a capture does not allow.
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            first = step()
        main.wait_stream(side)
        first.record_stream(main)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a data loader's, may go on using CUDA.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            output = step()  # Recorded, and not run.

    def replay() -> Tensor:
        graph.replay()
        return output

    return first, replay
