"""The one decoding loop: many prompts of token ids in, their continuations out.

Prompts are sorted by length and cut into batches of bounded size. A batch reads the start that its
prompts share once, and equal prompts once. It then takes one forward pass for each token, into a
cache that was allocated ahead, and a row leaves it as soon as it is finished.

What a row gets depends on its prompt and its seed. Its neighbours only change the rounding.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .cache import Cache
from .network import LilmModel
from .sampling import Sampling
from .steps import GraphSteps, Steps, can_replay, next_logits

BATCH_SIZE = 64
BATCH_TOKENS = 32_768


class Row(Protocol):
    """A sequence that is being written, and that says when it is finished."""

    #: The prompt and the tokens so far.
    ids: list[int]

    @property
    def room(self) -> int:
        """The most tokens that it may still take. It is finished at 0."""

    def add(self, token: int) -> None: ...


class Token(NamedTuple):
    """A token that has just been added to the row with the index `row`."""

    row: int
    id: int
    log_prob: float


@dataclass
class Completion:
    """What `generate` gives for one prompt.

    Attributes:
        tokens: The new tokens, with the stop token if it came to one.
        log_probs: For each, log_softmax(logits[:vocab_size] / temperature), in float32. That is
            what it was drawn from, unless `top_k` or `top_p` cut that down. Greedy decoding
            reports it at a temperature of 1.
    """

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


@dataclass
class TokenRow:
    """A row that takes `room` tokens, unless it comes to one of `stop_ids` first."""

    ids: list[int]
    room: int
    stop_ids: Collection[int] = ()

    def add(self, token: int) -> None:
        self.ids.append(token)
        self.room = 0 if token in self.stop_ids else self.room - 1


def generate(
    model: LilmModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    sampling: Sampling,
    *,
    stop_ids: Collection[int] = (),
    **options: Any,
) -> list[Completion]:
    """Continue each prompt, up to one of `stop_ids` or `max_new_tokens`, which may be one for each.

    The model may be in the middle of training: it runs without dropout and uncompiled. The ranks
    of a sharded model must make equally many passes, so give them equal prompts and no `stop_ids`.
    The `options` are those of `decode`, such as `vocab_size`, `seeds` and `batch_size`.
    """
    if not isinstance(model, LilmModel):
        raise TypeError(f"Expected a LilmModel, such as the `model` of a {type(model).__name__}.")
    limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    rows = [TokenRow(list(p), limit, stop_ids) for p, limit in zip(prompts, limits, strict=True)]
    if any(len(row.ids) + row.room - 1 > model.config.max_seq_len for row in rows):
        limit = model.config.max_seq_len
        raise ValueError(f"A prompt and its max_new_tokens are more than max_seq_len ({limit}).")
    completions = [Completion() for _ in rows]
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        if model.is_compiled:  # Every new shape would be compiled anew.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for token in decode(model, rows, sampling, **options):
            completions[token.row].tokens.append(token.id)
            completions[token.row].log_probs.append(token.log_prob)
    return completions


@torch.no_grad()
def decode(
    model: LilmModel,
    rows: Sequence[Row],
    sampling: Sampling,
    *,
    vocab_size: int | None = None,
    seeds: Sequence[int] | None = None,
    window: int | None = None,
    batch_size: int = BATCH_SIZE,
    batch_tokens: int = BATCH_TOKENS,
    cache: Cache | None = None,
    cuda_graph: bool = False,
) -> Iterator[Token]:
    """Add tokens to the rows until all are finished, and yield each token as it is added.

    Args:
        model: In eval mode.
        rows: At least one token each.
        sampling: How to choose. The global random state is neither read nor changed.
        vocab_size: The tokenizer's. The model may have more rows, which stand for no text.
        seeds: One for each row. By default they are `sampling.seeds_for` the prompts.
        window: The most tokens that the model sees, by default `max_seq_len`. A row that outgrows
            it loses its start: enough to finish, or else half of the window.
        batch_size: The most rows in a batch.
        batch_tokens: The most tokens that a batch of several rows may grow to, with its padding.
        cache: For a single row that fits the window, a cache that holds its first tokens. Whenever
            a token is yielded, the cache holds all those before it.
        cuda_graph: Take steps of a fixed shape, and on CUDA replay them as a graph. It is ignored
            with a `cache`, the lookups or a user's layers. This has not yet run on a GPU.
    """
    if not all(row.ids for row in rows):
        raise ValueError("A prompt needs at least one token.")
    seeds = sampling.seeds_for(row.ids for row in rows) if seeds is None else seeds
    if len(seeds) != len(rows):
        raise ValueError(f"Give one seed for each prompt: {len(rows)}, and not {len(seeds)}.")
    window = window or model.config.max_seq_len
    replays = cuda_graph and cache is None and can_replay(model)
    if len(rows) > 1 and model.config.has_user_layers and not _keeps_rows_first(model):
        batch_size = 1
    waiting = [_Job(n, *pair) for n, pair in enumerate(zip(rows, seeds, strict=True))]
    # A row comes round again if the window was full before it had finished.
    while waiting := [job for job in waiting if job.row.room > 0]:
        for job in waiting:
            job.slide(window)
        for batch in _batches(waiting, window, batch_size, batch_tokens):
            length = _final_length(batch, window)
            state = cache or Cache()
            state.capacity = length
            logits = _read(model, [job.seen for job in batch], state, vocab_size)
            count = length + 1 - state.length
            steps = (
                GraphSteps(model, state, len(batch), vocab_size)
                if replays
                else Steps(model, state, vocab_size)
            )
            yield from _write(batch, logits, steps, count, sampling)
            del state, steps  # Before the next batch allocates its own.


class _Job:
    """A row, with its random stream and the part of it that the model sees."""

    def __init__(self, index: int, row: Row, seed: int) -> None:
        self.index, self.row, self.stream = index, row, Random(int(seed))
        self._start = 0

    @property
    def seen(self) -> list[int]:
        return self.row.ids[self._start :]

    def __len__(self) -> int:
        return len(self.row.ids) - self._start

    def slide(self, window: int) -> None:
        if len(self) > window:
            self._start = len(self.row.ids) - max(window + 1 - self.row.room, (window + 1) // 2)


def _keeps_rows_first(model: LilmModel) -> bool:
    """Whether rows can be picked from its cache. A user's mixer may keep (layers, B, width)."""
    for rows in 2, 3:
        cache, ids = Cache(), model.head.weight.new_zeros(rows, 1, dtype=torch.long)
        next_logits(model, ids, cache, 1)
        kept = (state for layer in cache.layers.values() for state in layer.values())
        if not all(isinstance(state, Tensor) and state.shape[:1] == (rows,) for state in kept):
            return False
    return True


def _batches(jobs: list[_Job], window: int, size: int, tokens: int) -> list[list[_Job]]:
    """Group the jobs, with the longest first so that a lack of memory shows at once."""
    batches: list[list[_Job]] = [[]]
    for job in sorted(jobs, key=lambda job: (len(job), job.seen), reverse=True):
        larger = [*batches[-1], job]
        fits = len(larger) <= size and len(larger) * _final_length(larger, window) <= tokens
        if fits or len(larger) == 1:
            batches[-1] = larger
        else:
            batches.append([job])
    return batches


def _final_length(batch: list[_Job], window: int) -> int:
    """The most tokens that its cache will hold. The last new token is never read."""
    return min(len(batch[0]) + max(job.row.room for job in batch) - 1, window)


def _read(
    model: LilmModel, prompts: list[list[int]], cache: Cache, vocab_size: int | None
) -> Tensor:
    """Put the prompts in the cache, and give the logits of each one's next token."""
    device = model.head.weight.device
    distinct = list(dict.fromkeys(tuple(prompt[cache.length :]) for prompt in prompts))
    place = {prompt: index for index, prompt in enumerate(distinct)}
    rows = torch.tensor([place[tuple(p[cache.length :])] for p in prompts], device=device)
    # Padding would follow the shared start, and a user's mixer is checked only with padding first.
    if len(distinct) > 1 and not model.config.has_user_layers and (shared := _shared(distinct)):
        next_logits(model, torch.tensor([distinct[0][:shared]], device=device), cache, 1)
        cache.select(rows.new_zeros(len(distinct)))
        distinct = [prompt[shared:] for prompt in distinct]
    longest = max(map(len, distinct))
    ids = torch.tensor([(-1,) * (longest - len(p)) + p for p in distinct], device=device)
    mask = ids >= 0 if min(map(len, distinct)) < longest else None
    logits = next_logits(model, ids if mask is None else ids * mask, cache, vocab_size, mask)
    if len(distinct) < len(prompts):
        cache.select(rows)
    return logits[rows]


def _shared(prompts: list[tuple[int, ...]]) -> int:
    """Count the first tokens that all prompts have in common, leaving each at least one."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    differing = (index for index, column in enumerate(columns) if len(set(column)) > 1)
    return next(differing, min(map(len, prompts)) - 1)


def _write(
    batch: list[_Job], logits: Tensor, steps: Steps, count: int, sampling: Sampling
) -> Iterator[Token]:
    """Add up to `count` tokens to each row, beginning with those for `logits`."""
    for left in reversed(range(count)):
        tokens = sampling.choose(logits, [job.stream for job in batch])
        log_probs = sampling.log_probs(logits, tokens)
        for job, token, log_prob in zip(batch, tokens.tolist(), log_probs.tolist(), strict=True):
            if math.isnan(log_prob):
                raise FloatingPointError("The model's logits are not finite.")
            job.row.add(token)
            yield Token(job.index, token, log_prob)
        kept = _open_places(batch)
        if not (kept and left):
            return
        if len(kept) < len(batch):
            batch, places = [batch[place] for place in kept], tokens.new_tensor(kept)
            steps.select(places)
            tokens = tokens[places]
        logits = steps.take(tokens)


def _open_places(batch: list[_Job]) -> list[int]:
    """The places of the unfinished rows. The last fill the gaps, so that few have to move."""
    places = [place for place, job in enumerate(batch) if job.row.room > 0]
    kept = list(range(len(places)))
    for place in range(len(kept)):
        if batch[place].row.room <= 0:
            kept[place] = places.pop()
    return kept
