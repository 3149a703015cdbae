"""Continuing prompts as text. Each prompt is read as the start of a document."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.data.tokens.prompts import document_start
from lilm_lightning.errors import UserError
from lilm_lightning.model.sampling import Sampling, next_tokens
from lilm_lightning.release.trained import TrainedModel

DEFAULT_NEW_TOKENS = 256
_DEFAULT_SAMPLING = Sampling()


def generate(
    trained: TrainedModel,
    prompts: Sequence[str],
    max_new_tokens: int | None = None,
    sampling: Sampling = _DEFAULT_SAMPLING,
) -> list[str]:
    """Give the continuation of each prompt. The prompts are decoded as one batch."""
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of strings.")
    if not prompts:
        return []
    return deque(_texts_so_far(trained, prompts, max_new_tokens, sampling), maxlen=1).pop()


def stream(
    trained: TrainedModel,
    prompt: str,
    max_new_tokens: int | None = None,
    sampling: Sampling = _DEFAULT_SAMPLING,
) -> Iterator[str]:
    """Give the continuation of a prompt, a few characters at a time as it is written."""
    shown = 0
    for (text,) in _texts_so_far(trained, [prompt], max_new_tokens, sampling):
        if len(text) > shown:
            yield text[shown:]
            shown = len(text)


def _texts_so_far(
    trained: TrainedModel, prompts: Sequence[str], max_new_tokens: int | None, sampling: Sampling
) -> Iterator[list[str]]:
    encoded, count = _encode_prompts(trained, prompts, max_new_tokens)
    rows = [Continuation(trained.tokenizer, prompt) for prompt in encoded]
    steps = next_tokens(trained.model, encoded, sampling, trained.tokenizer.vocab_size)
    for tokens in islice(steps, count):
        for row, token in zip(rows, tokens, strict=True):
            row.add(token)
        yield [row.text for row in rows]
        if all(row.has_ended for row in rows):
            return


def _encode_prompts(
    trained: TrainedModel, prompts: Sequence[str], max_new_tokens: int | None
) -> tuple[list[list[int]], int]:
    """Give the prompts' tokens and the number of new ones, if together they fit the model."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
    try:
        "".join(prompts).encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid UTF-8. Convert it, with iconv for one.") from None
    encoded = [document_start(trained.tokenizer, prompt) for prompt in prompts]
    # The end of text in front takes a position, and the last new token takes none.
    length, limit = max(map(len, encoded)) - 1, trained.model.config.max_seq_len
    if length + (max_new_tokens or 1) > limit:
        raise UserError(
            f"The model's max_seq_len is {limit}, so the prompt's {length} tokens leave room for "
            f"{max(limit - length, 0)} new ones.\nShorten the prompt, or lower max_new_tokens."
        )
    return encoded, max_new_tokens or min(DEFAULT_NEW_TOKENS, limit - length)
