"""A trained model as lm-evaluation-harness asks for one."""

import json
import math
from collections import Counter, defaultdict
from itertools import takewhile
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from lilm_lightning.data.read.messages import conversation_of
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.data.tokens.continuation import Continuation
from lilm_lightning.data.tokens.prompts import document_start, require_plain
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.generation import write
from lilm_lightning.release.likelihood import log_likelihoods
from lilm_lightning.release.trained import LanguageModel

_BLIND_GUESS_OF_A_BYTE = math.log(1 / 256)
# Starts a context that holds messages. No task has a text that starts so.
_MESSAGES = "\0messages\0"


class HarnessModel(LM):  # type: ignore[misc]
    """The harness's view of a model. Every text follows an end-of-text token, as in training.

    The harness takes a chat prompt to be a string, in which a control token could not be told
    from a text that spells one. So the string holds the messages, which become tokens only here.
    """

    tokenizer_name = "lilm"

    def __init__(
        self,
        trained: LanguageModel,
        batch_size: int,
        tools: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._trained = trained
        self._batch_size = batch_size
        self._tools, self._kwargs = tools, chat_template_kwargs
        #: By task and document, the tools that came with a question.
        self.offered_tools: defaultdict[Any, dict[Any, Any]] = defaultdict(dict)
        #: By task and document, how many tokens a prompt left for a generated answer.
        self.room: defaultdict[Any, dict[Any, int]] = defaultdict(dict)
        #: By task, the answers that outgrew the context, though their prompts fitted.
        self.long_answers: Counter[Any] = Counter()
        #: By task, the documents whose prompt the model did not see whole with each choice.
        self.cut_documents: defaultdict[Any, set[Any]] = defaultdict(set)
        #: By task, the scored bytes that the tokenizer has no token for.
        self.unknown_bytes: Counter[Any] = Counter()
        #: The tasks with a scored text that its tokens do not give back.
        self.altered_tasks: set[Any] = set()

    def count_cut(self, task: str, samples: list[dict[str, Any]]) -> int:
        """Count the prompts that do not fit with their right answers, whatever the model wrote."""
        cut = set(self.cut_documents[task])
        for sample in samples:
            targets = sample["target"] if isinstance(sample["target"], list) else [sample["target"]]
            lengths = (len(self._trained.tokenizer.encode(str(target))) for target in targets)
            needed = min(lengths, default=0) or 1
            if needed > self.room[task].get(sample["doc_id"], math.inf):
                cut.add(sample["doc_id"])
        return len(cut)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Pack messages into a string. Without a generation prompt, the last begins the answer."""
        messages = list(chat_history)
        begun = "" if add_generation_prompt else messages.pop()["content"]
        return f"{_MESSAGES}{json.dumps(messages)}\0{begun}"

    def _tokens(self, request: Any, text: str, is_scored: bool = True) -> list[int]:
        tokenizer = self._trained.tokenizer
        messages, begun = _split(text)
        if messages is None:
            if len(request.args) > 1:  # A perplexity has no prompt.
                require_plain(tokenizer, request.args[0])
            return document_start(tokenizer, text)
        # A row brings its own tools in a column, as in training.
        if tools := getattr(request, "doc", {}).get("tools") or self._tools:
            task, document = _document(request)
            self.offered_tools[task][document] = conversation_of([], tools).tools
        chat_format = format_of(tokenizer, self._kwargs)
        return chat_format.prompt(messages, tools, begun if begun or is_scored else None)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        return self._score([(request, *request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [(request, "", request.args[0]) for request in requests]
        return [total for total, _ in self._score(texts)]

    def _score(self, requests: list[tuple[Any, str, str]]) -> list[tuple[float, bool]]:
        questions = defaultdict(list)
        for index, (request, context, choice) in enumerate(requests):
            questions[*_document(request), context].append((index, choice))
        pairs, unknown = {}, {}
        for (task, document, context), choices in questions.items():
            request = requests[choices[0][0]][0]
            start, texts = self._encode_choices(request, context, [text for _, text in choices])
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

    def _encode_choices(
        self, request: Any, context: str, choices: list[str]
    ) -> tuple[int, list[list[int]]]:
        """Give the position where scoring starts, and the whole text's tokens for each choice.

        A choice can share a token with the end of its context, as in "hero" + "n". Then all
        choices are scored from that token on, so that they rank as their whole texts do.
        """
        texts = [self._tokens(request, context + choice) for choice in choices]
        # As in the harness's own models, the spaces that end a context count with the choice.
        shared = self._tokens(request, context.rstrip() if any(choices) else context)
        columns = zip(shared, *texts, strict=False)
        return len(list(takewhile(lambda column: len(set(column)) == 1, columns))), texts

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[_generation_settings(request.args[1])].append(index)
        answers: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None, leave=False) as progress:
            for (count, sampling, stops), group in alike.items():
                asked = [requests[index] for index in group]
                texts = self._answer(asked, count, sampling, stops, progress)
                answers.update(zip(group, texts, strict=True))
        return [answers[index] for index in range(len(requests))]

    def _answer(
        self,
        requests: list[Any],
        count: int,
        sampling: Sampling,
        stops: tuple[str, ...],
        progress: Any,
    ) -> list[str]:
        tokenizer, length = self._trained.tokenizer, self._trained.seq_len
        prompts = [self._tokens(request, request.args[0], is_scored=False) for request in requests]
        rows: list[Continuation] = []
        for request, prompt in zip(requests, prompts, strict=True):
            messages, begun = _split(request.args[0])
            writer = tokenizer if messages is None else format_of(tokenizer, self._kwargs)
            if messages is None or begun:
                rows.append(Continuation(writer, prompt, stops, count))
            else:
                rows.append(FinalAnswer(writer, prompt, stops, count, free=length))
        sizes = {"batch_size": self._batch_size, "batch_tokens": self._batch_size * length}
        for token in write(self._trained, rows, sampling, window=length, **sizes):
            progress.update(not rows[token.row].is_open)
        for request, prompt, row in zip(requests, prompts, rows, strict=True):
            task, document = _document(request)
            self.room[task][document] = length + 1 - len(prompt)
            self.long_answers[task] += len(prompt) <= length < len(row.ids) - 1
        return [row.text for row in rows]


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
    # Repeatable, yet a task that asks twice gets two different answers.
    sampling = Sampling(temperature, settings.get("top_k") or 0, settings.get("top_p") or 1.0, 0)
    return max(settings["max_gen_toks"], 1), sampling, tuple(settings["until"])
