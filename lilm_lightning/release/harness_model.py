"""A trained model as lm-evaluation-harness asks for one."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.data.tokens.prompts import document_start
from lilm_lightning.model.sampling import Sampling, next_tokens
from lilm_lightning.release.likelihood import log_likelihoods
from lilm_lightning.release.trained import TrainedModel

_BLIND_GUESS_OF_A_BYTE = math.log(1 / 256)
# Starts a context that holds messages. No task has a text that starts so.
_MESSAGES = "\0messages\0"


class HarnessModel(LM):  # type: ignore[misc]
    """The harness's view of a model. Every text follows an end-of-text token, as in training.

    The harness takes a chat prompt to be a string, in which a control token could not be told
    from a text that spells one. So the string holds the messages, which become tokens only here.
    """

    tokenizer_name = "lilm"

    def __init__(self, trained: TrainedModel, batch_size: int) -> None:
        super().__init__()
        self._trained = trained
        self._batch_size = batch_size
        #: By task, the documents whose prompt the model did not see whole.
        self.cut_documents: defaultdict[Any, set[Any]] = defaultdict(set)
        #: By task, the scored bytes that the tokenizer has no token for.
        self.unknown_bytes: Counter[Any] = Counter()
        #: The tasks with a scored text that its tokens do not give back.
        self.altered_tasks: set[Any] = set()

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Pack messages into a string. Without a generation prompt, the last begins the answer."""
        messages = list(chat_history)
        begun = "" if add_generation_prompt else messages.pop()["content"]
        return f"{_MESSAGES}{json.dumps(messages)}\0{begun}"

    def _tokens(self, text: str) -> list[int]:
        tokenizer = self._trained.tokenizer
        messages, rest = _split(text)
        if messages is None:
            return document_start(tokenizer, text)
        return encoder_of(tokenizer).prompt(messages, begun=rest)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        return self._score([(*_document(request), *request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [(*_document(request), "", request.args[0]) for request in requests]
        return [total for total, _ in self._score(texts)]

    def _score(self, requests: list[tuple[Any, Any, str, str]]) -> list[tuple[float, bool]]:
        questions = defaultdict(list)
        for index, (task, document, context, choice) in enumerate(requests):
            questions[task, document, context].append((index, choice))
        pairs, unknown = {}, {}
        for (task, document, context), choices in questions.items():
            start, texts = self._encode_choices(context, [choice for _, choice in choices])
            lost_before = self._lost_bytes(context)
            for (index, choice), tokens in zip(choices, texts, strict=True):
                pairs[index] = tokens[:start], tokens[start:]
                unknown[index] = max(self._lost_bytes(context + choice) - lost_before, 0)
                if choice and len(tokens) == start:
                    # White space, which some tokenizers drop.
                    unknown[index] = len(choice.encode())
                self.unknown_bytes[task] += unknown[index]
                if not self._trained.tokenizer.round_trips(choice):
                    self.altered_tasks.add(task)
                if start > 1 and len(tokens) > self._trained.seq_len + 1:
                    self.cut_documents[task].add(document)
        ordered = [pairs[index] for index in range(len(requests))]
        scores = log_likelihoods(self._trained, ordered, self._batch_size)
        # One [UNK] can stand for any amount of text, and is easy to predict.
        return [
            (total + unknown[index] * _BLIND_GUESS_OF_A_BYTE, is_greedy and not unknown[index])
            for index, (total, is_greedy) in enumerate(scores)
        ]

    def _lost_bytes(self, text: str) -> int:
        tokenizer = self._trained.tokenizer
        if tokenizer.covers_all_text:
            return 0
        _, text = _split(text)
        return tokenizer.lost_bytes(text, tokenizer.encode_batch([text])[0])

    def _encode_choices(self, context: str, choices: list[str]) -> tuple[int, list[list[int]]]:
        """Give the position where scoring starts, and the whole text's tokens for each choice.

        A choice can share a token with the end of its context, as in "hero" + "n". Then all
        choices are scored from that token on, so that they rank as their whole texts do.
        """
        texts = [self._tokens(context + choice) for choice in choices]
        # As in the harness's own models, the spaces that end a context count with the choice.
        shared = self._tokens(context.rstrip() if any(choices) else context)
        columns = zip(shared, *texts, strict=False)
        return len(list(takewhile(lambda column: len(set(column)) == 1, columns))), texts

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[_generation_settings(request.args[1])].append(index)
        answers: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None, leave=False) as progress:
            for (count, sampling, stops), group in alike.items():
                group.sort(key=lambda index: -len(requests[index].args[0]))
                for start in range(0, len(group), self._batch_size):
                    indexes = group[start : start + self._batch_size]
                    # Repeatable, yet a task that asks twice gets two different answers.
                    seeded = replace(sampling, seed=indexes[0] << 32)
                    texts = self._answer([requests[i] for i in indexes], count, seeded, stops)
                    answers.update(zip(indexes, texts, strict=True))
                    progress.update(len(indexes))
        return [answers[index] for index in range(len(requests))]

    def _answer(
        self, requests: list[Any], count: int, sampling: Sampling, stops: tuple[str, ...]
    ) -> list[str]:
        """Generate a batch of answers. A text loses its start only once the context is full."""
        model, tokenizer = self._trained.model, self._trained.tokenizer
        length = self._trained.seq_len
        prompts = [self._tokens(request.args[0]) for request in requests]
        answers = [Continuation(tokenizer, prompt, stops) for prompt in prompts]
        rows = list(zip(requests, prompts, answers, strict=True))
        while count and (rows := [row for row in rows if not row[2].has_ended]):
            for request, window, _ in rows:
                if len(window) > length:
                    del window[: -max(length + 1 - count, (length + 1) // 2)]
                    if request.args[0]:
                        task, document = _document(request)
                        self.cut_documents[task].add(document)
            windows = [window for _, window, _ in rows]
            steps = next_tokens(model, windows, sampling, tokenizer.vocab_size)
            for tokens in islice(steps, min(count, length + 1 - max(map(len, windows)))):
                count -= 1
                for (_, window, answer), token in zip(rows, tokens, strict=True):
                    window.append(token)
                    answer.add(token)
                if all(answer.has_ended for answer in answers):
                    break
            sampling = replace(sampling, seed=(sampling.seed or 0) + 1)
        return [answer.text for answer in answers]


def _split(text: str) -> tuple[list[dict[str, str]] | None, str]:
    """Split a context into its messages, if it has any, and the text that follows them."""
    if not text.startswith(_MESSAGES):
        return None, text
    messages, _, rest = text.removeprefix(_MESSAGES).partition("\0")
    return json.loads(messages), rest


def _document(request: Any) -> tuple[Any, Any]:
    """Give the task and the document that a request belongs to, if it has any."""
    return getattr(request, "task_name", None), getattr(request, "doc_id", None)


def _generation_settings(asked: dict[str, Any]) -> tuple[int, Sampling, tuple[str, ...]]:
    settings = normalize_gen_kwargs(asked)
    temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
    sampling = Sampling(temperature, settings.get("top_k") or 0, settings.get("top_p") or 1.0)
    return max(settings["max_gen_toks"], 1), sampling, tuple(settings["until"])
