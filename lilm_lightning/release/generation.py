"""From prompts to text."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model.sampling import Sampling, next_tokens
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.training.callbacks.samples import document_start

DEFAULT_NEW_TOKENS = 256
_DEFAULT_SAMPLING = Sampling()


class Continuation:
    """The text after a prompt, which grows by whole characters."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.has_ended = False
        self._tokenizer = tokenizer
        self._stops = stops
        # With the prompt, since some tokenizers drop the space that a text starts with.
        self._ids = list(prompt)
        self._start = len(tokenizer.decode(prompt))

    def add(self, token: int) -> None:
        if self.has_ended:
            return
        self._ids.append(token)
        self.has_ended = token == self._tokenizer.eot_id
        # The first bytes of a character decode as U+FFFD. They wait for the rest.
        decoded = self._tokenizer.decode(self._ids).rstrip("\ufffd")
        self.text += decoded[self._start + len(self.text) :]
        if ends := [self.text.index(stop) for stop in self._stops if stop and stop in self.text]:
            self.text, self.has_ended = self.text[: min(ends)], True


def continuations(
    trained: TrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stops: Sequence[str] = (),
) -> Iterator[list[str]]:
    """After each token, the text so far for each prompt."""
    rows = [Continuation(trained.tokenizer, prompt, stops) for prompt in prompts]
    steps = next_tokens(trained.model, prompts, sampling, trained.tokenizer.vocab_size)
    for tokens in islice(steps, max_new_tokens):
        for row, token in zip(rows, tokens, strict=True):
            row.add(token)
        yield [row.text for row in rows]
        if all(row.has_ended for row in rows):
            return


def generate(
    trained: TrainedModel,
    prompts: Sequence[str],
    max_new_tokens: int | None = None,
    sampling: Sampling = _DEFAULT_SAMPLING,
) -> list[str]:
    """The continuation of each prompt, decoded as one batch."""
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of strings.")
    if not prompts:
        return []
    return last(continuations(trained, *_request(trained, prompts, max_new_tokens), sampling))


def stream(
    trained: TrainedModel,
    prompt: str,
    max_new_tokens: int | None = None,
    sampling: Sampling = _DEFAULT_SAMPLING,
) -> Iterator[str]:
    """The continuation, piece by piece as it is written."""
    shown = 0
    for (text,) in continuations(trained, *_request(trained, [prompt], max_new_tokens), sampling):
        if len(text) > shown:
            yield text[shown:]
            shown = len(text)


def last(steps: Iterator[list[str]]) -> list[str]:
    return deque(steps, maxlen=1).pop()


def _request(
    trained: TrainedModel, prompts: Sequence[str], max_new_tokens: int | None
) -> tuple[list[list[int]], int]:
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 1.")
    try:
        "".join(prompts).encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not valid UTF-8. Convert it, with iconv for one.") from None
    encoded = [document_start(trained.tokenizer, prompt) for prompt in prompts]
    # The end of text in front takes a position, and the last new token takes none.
    length, limit = max(map(len, encoded)) - 1, trained.model.config.max_seq_len
    if length >= limit:
        raise UserError(
            f"The prompt has {length} tokens, and the model's max_seq_len is {limit}.\n"
            f"Shorten it to {limit - 1} tokens or fewer."
        )
    if max_new_tokens and length + max_new_tokens > limit:
        raise UserError(
            f"The prompt's {length} tokens and {max_new_tokens} new ones are more than the "
            f"model's max_seq_len ({limit}).\nSet max_new_tokens to {limit - length} or less."
        )
    return encoded, max_new_tokens or min(DEFAULT_NEW_TOKENS, limit - length)
