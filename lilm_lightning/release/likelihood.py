"""The log-likelihood of token sequences, of any length, in batches."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from lilm_lightning.data.read.messages import Message
from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.data.tokens.continuation import require_utf8
from lilm_lightning.data.tokens.prompts import document_start, require_plain
from lilm_lightning.errors import UserError
from lilm_lightning.model.layers import project
from lilm_lightning.release.trained import LanguageModel, TrainedModel

_LOGIT_ROWS = 512


class _Window(NamedTuple):
    request: int
    # One more than the model reads. The last `scored` of them count.
    tokens: list[int]
    scored: int


def score(
    trained: TrainedModel,
    texts: Sequence[str | list[Message]],
    batch_size: int = 16,
    tools: Any = None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> list[float]:
    """Give each text's loss: the mean cross-entropy of its tokens, in nats.

    A text is read as the start of a document, and no end-of-text token is added to it. For a list
    of messages it is the loss of the last answer, with the token that ends it.
    """
    if isinstance(texts, str) or not all(isinstance(text, str | list) for text in texts):
        raise TypeError("texts must be a list of strings, or of lists of messages.")
    requests = []
    for index, text in enumerate(texts):
        if isinstance(text, list):
            chat_format = format_of(trained.tokenizer, chat_template_kwargs)
            requests.append(chat_format.prompt_and_answer(text, tools))
            continue
        require_utf8(text)
        require_plain(trained.tokenizer, text)
        start, *tokens = document_start(trained.tokenizer, text)
        if not tokens:
            raise UserError(f"texts[{index}] has no tokens, and so no loss. Leave it out.")
        requests.append(([start], tokens))
    scores = zip(log_likelihoods(trained, requests, batch_size), requests, strict=True)
    return [-total / len(tokens) for (total, _), (_, tokens) in scores]


def log_likelihoods(
    trained: LanguageModel, requests: Sequence[tuple[list[int], list[int]]], batch_size: int
) -> list[tuple[float, bool]]:
    """Give each continuation's log-probability, and whether greedy decoding would write it.

    A context has at least one token. The model sees at most the length that it was trained on.
    """
    windows = [
        window
        for index, (context, continuation) in enumerate(requests)
        for window in _windows(index, context + continuation, len(context), trained.seq_len)
    ]
    # Little padding, and a batch too large for the memory fails at once.
    windows.sort(key=lambda window: -len(window.tokens))
    totals, greedy = [0.0] * len(requests), [True] * len(requests)
    for start in tqdm(range(0, len(windows), batch_size), "Scoring", disable=None, leave=False):
        batch = windows[start : start + batch_size]
        for window, scores in zip(batch, _score(trained, batch), strict=True):
            totals[window.request] += scores[:, 0].sum().item()
            greedy[window.request] &= bool(scores[:, 1].all())
    return list(zip(totals, greedy, strict=True))


def _windows(request: int, tokens: list[int], first: int, length: int) -> Iterator[_Window]:
    """Cut windows that score each token from `first` on once, with as much context as fits."""
    for start in range(first, len(tokens), length):
        end = min(start + length, len(tokens))
        yield _Window(request, tokens[max(end - length - 1, 0) : end], end - start)


@torch.no_grad()
def _score(trained: LanguageModel, batch: list[_Window]) -> Sequence[Tensor]:
    device = trained.model.head.weight.device
    # Padding on the right needs no mask, since no token sees a later one.
    pad = partial(pad_sequence, batch_first=True)
    tokens = pad([torch.tensor(window.tokens) for window in batch]).to(device)
    marks = [torch.arange(len(w.tokens) - 1, 0, -1) <= w.scored for w in batch]
    is_scored = pad(marks).to(device)
    targets = tokens[:, 1:][is_scored]

    def read_out(hidden: Tensor, head: Tensor) -> Tensor:
        parts = []
        chunks = hidden[is_scored].split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS)
        for rows, wanted in zip(*chunks, strict=True):
            logits = project(rows, head)
            is_likeliest = logits[:, : trained.tokenizer.vocab_size].argmax(-1) == wanted
            losses = F.cross_entropy(logits, wanted, reduction="none")
            parts.append(torch.stack((-losses, is_likeliest), dim=-1))
        return torch.cat(parts)

    scores = trained.model(tokens[:, :-1], read_out).cpu().double()
    return list(scores.split([window.scored for window in batch]))
