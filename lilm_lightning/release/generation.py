"""Continuing texts and answering conversations, in batches."""

from collections.abc import Iterator, Sequence
from typing import Any

from lilm_lightning.data.read.messages import Message
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.continuation import Continuation, require_utf8, token_limit
from lilm_lightning.data.tokens.prompts import document_start, require_plain
from lilm_lightning.model.decoding import Token, decode
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.trained import LanguageModel, TrainedModel

DEFAULT_SAMPLING = Sampling()


def generate(
    trained: TrainedModel,
    prompts: Sequence[str],
    max_new_tokens: int | None = None,
    sampling: Sampling = DEFAULT_SAMPLING,
) -> list[str]:
    """Give the continuation of each prompt, which is read as the start of a document."""
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of strings.")
    rows = [_continuation(trained, prompt, max_new_tokens) for prompt in prompts]
    return complete(trained, rows, sampling)


def stream(
    trained: TrainedModel,
    prompt: str,
    max_new_tokens: int | None = None,
    sampling: Sampling = DEFAULT_SAMPLING,
) -> Iterator[str]:
    """Give the continuation of a prompt, a few characters at a time as it is written."""
    row = _continuation(trained, prompt, max_new_tokens)
    return row.pieces(write(trained, [row], sampling))


def answer(
    trained: TrainedModel,
    conversations: Sequence[str | list[Message]],
    max_new_tokens: int | None = None,
    sampling: Sampling = DEFAULT_SAMPLING,
    tools: Any = None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> list[str]:
    """Give a chat model's answer to each conversation: a list of messages, or a user's text."""
    if isinstance(conversations, str):
        raise TypeError("conversations must be a list.")
    chat_format = format_of(trained.tokenizer, chat_template_kwargs)
    length = trained.model.config.max_seq_len
    prompts = [chat_format.prompt(conversation, tools) for conversation in conversations]
    rows = [Answer(chat_format, p, limit=token_limit(p, max_new_tokens, length)) for p in prompts]
    return complete(trained, rows, sampling)


def write(
    trained: LanguageModel, rows: Sequence[Continuation], sampling: Sampling, **options: Any
) -> Iterator[Token]:
    """Run `decode`, with its `options`, on the tokens that the tokenizer has."""
    return decode(trained.model, rows, sampling, vocab_size=trained.tokenizer.vocab_size, **options)


def complete(trained: TrainedModel, rows: Sequence[Continuation], sampling: Sampling) -> list[str]:
    for _ in write(trained, rows, sampling):
        pass
    return [row.text for row in rows]


def _continuation(trained: TrainedModel, prompt: str, max_new_tokens: int | None) -> Continuation:
    tokenizer = trained.tokenizer
    require_utf8(prompt)
    require_plain(tokenizer, prompt)
    ids = document_start(tokenizer, prompt)
    limit = token_limit(ids, max_new_tokens, trained.model.config.max_seq_len)
    return Continuation(tokenizer, ids, limit=limit)
