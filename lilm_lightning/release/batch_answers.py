"""Answer a file's worth of conversations, so that neither a bad row nor a stop loses an answer."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tqdm import tqdm

from lilm_lightning.data.read.messages import Conversation, conversation_of
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.continuation import token_limit
from lilm_lightning.errors import UserError
from lilm_lightning.model.decoding import BATCH_SIZE
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.generation import write
from lilm_lightning.release.trained import TrainedModel

# So many rows are sorted by length together. More would pad less, and be reported later.
_GROUP = 4 * BATCH_SIZE


class Defaults(NamedTuple):
    """What holds for each conversation that does not bring its own."""

    system: str | None
    tools: Any
    chat_template_kwargs: dict[str, Any] | None


def answer_in_order(
    trained: TrainedModel,
    questions: Sequence[Conversation],
    defaults: Defaults,
    max_new_tokens: int | None,
    sampling: Sampling,
    report: Callable[[dict[str, Any]], None],
) -> None:
    """Report each question's `row`, from 1, with its `answer` and `finish_reason` or its `error`.

    If it is interrupted, it first reports every answer that is complete.
    """
    # Try the defaults alone first: a fault in them would otherwise be blamed on every row.
    _start(trained, conversation_of([{"role": "user", "content": "?"}]), defaults, max_new_tokens)
    results: list[Answer | str] = []
    for question in questions:
        try:
            results.append(_start(trained, question, defaults, max_new_tokens))
        except UserError as error:
            results.append(f"{question.place}: {error}")
    seeds = iter(sampling.seeds_for(row.ids for row in results if isinstance(row, Answer)))
    for first in range(0, len(results), _GROUP):
        group = results[first : first + _GROUP]
        rows = [row for row in group if isinstance(row, Answer)]
        try:
            steps = write(trained, rows, sampling, seeds=list(islice(seeds, len(rows))))
            with tqdm(
                desc="Answering", total=len(results), initial=first, leave=False, disable=None
            ) as bar:
                for token in steps:
                    bar.update(not rows[token.row].is_open)
        finally:
            for number, result in enumerate(group, first + 1):
                if isinstance(result, str):
                    report({"row": number, "error": result})
                elif not result.is_open:
                    reason = "stop" if result.has_ended else "length"
                    report({"row": number, "answer": result.text, "finish_reason": reason})


def _start(
    trained: TrainedModel, question: Conversation, defaults: Defaults, max_new_tokens: int | None
) -> Answer:
    """Make the empty answer to a question. As in `Chat`, it is cut short at `max_seq_len`."""
    messages, own = question.messages, question.chat_template_kwargs or {}
    if not any(message["role"] != "system" and message["content"] for message in messages):
        raise UserError("It holds no question.")
    if not isinstance(own, dict):
        raise UserError(f"Its chat_template_kwargs must be a mapping, and not {own!r:.80}.")
    if defaults.system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": defaults.system}, *messages]
    chat_format = format_of(trained.tokenizer, (defaults.chat_template_kwargs or {}) | own)
    prompt = chat_format.prompt(messages, question.tools or defaults.tools)
    length = trained.model.config.max_seq_len
    if max_new_tokens is not None:
        max_new_tokens = min(max_new_tokens, max(length + 1 - len(prompt), 1))
    return Answer(chat_format, prompt, limit=token_limit(prompt, max_new_tokens, length))
