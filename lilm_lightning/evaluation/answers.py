"""Generate the answers to held-out conversations, and score them."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, NamedTuple

from lilm_lightning.config.metrics import OUR_SCORERS, fingerprint_of, scorer_name, scorer_path
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.batches.questions import Question
from lilm_lightning.data.read.messages import texts_of
from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.model import LilmModel, import_class
from lilm_lightning.model.decoding import decode
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.objectives.rewards import Record, Scorer, call_scorer
from lilm_lightning.runs.scores import Examples
from lilm_lightning.runs.user_code import source_of

_FEWEST_NEW_TOKENS, _NEW_TOKENS_FOR_PROMPTS = 32, 256


class Reply(NamedTuple):
    #: Without its reasoning, which `whole` has too.
    text: str
    whole: str
    has_ended: bool


@dataclass
class AnswerScores:
    metrics: dict[str, float] = field(default_factory=dict)
    examples: dict[str, Examples] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    #: A row for each question.
    table: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class LoadedScorer(NamedTuple):
    function: Scorer
    #: Of a user's, as it was when it was imported. Ours have none.
    source: dict[str, str]

    @property
    def higher_is_better(self) -> bool:
        return bool(getattr(self.function, "higher_is_better", True))


def load_scorers(names: Sequence[str]) -> dict[str, LoadedScorer]:
    paths = map(scorer_path, names)
    return {scorer_name(p): LoadedScorer(import_class(p), source_of([p])) for p in paths}


def default_limit(questions: Sequence[Question]) -> int:
    """Give one limit for all answers, so that none is told how long it should be."""
    has_prompts = any(question.conversation.is_prompt for question in questions)
    fewest = _NEW_TOKENS_FOR_PROMPTS if has_prompts else _FEWEST_NEW_TOKENS
    return max(2 * max(len(question.answer_ids) for question in questions), fewest)


def write_replies(
    model: LilmModel, tokenizer: Tokenizer, questions: Sequence[Question], limit: int
) -> list[Reply]:
    """Answer greedily. A conversation that outgrows `max_seq_len` goes on without its start."""
    rows = [FinalAnswer(format_of(tokenizer), each.prompt, limit=limit) for each in questions]
    for _ in decode(model, rows, Sampling(temperature=0), vocab_size=tokenizer.vocab_size):
        pass
    return [Reply(row.text, row.with_reasoning, row.has_ended) for row in rows]


def score_replies(
    split: str,
    questions: Sequence[Question],
    replies: Sequence[Reply],
    scorers: Mapping[str, LoadedScorer],
    tokenizer: Tokenizer,
) -> AnswerScores:
    """Score the replies of all sources together, and of each if there are several."""
    scores = AnswerScores(table=list(map(_row, questions, replies)))
    places = [question.conversation.place for question in questions]
    in_order = sorted(range(len(questions)), key=lambda number: questions[number].key)
    groups = {split: in_order}
    if len(sources := dict.fromkeys(question.source for question in questions)) > 1:
        for source in sources:
            groups[f"{split}/{source}"] = [n for n in in_order if questions[n].source == source]
    for prefix, numbers in groups.items():
        scores.metrics[f"{prefix}/answers"] = len(numbers)

    parse = format_of(tokenizer).parse
    for name, scorer in scorers.items():
        results = []
        for question, reply in zip(questions, replies, strict=True):
            conversation = question.conversation
            row = copy.deepcopy(conversation.row or {"messages": conversation.messages})
            record = Record(row, None if conversation.is_prompt else question.expected, parse)
            results.append(call_scorer(scorer.function, reply.text, record))
        for row, result in zip(scores.table, results, strict=True):
            row[name] = None if isinstance(result, str) else result
            if isinstance(result, str):
                row[f"{name}_error"] = result
        _add_scorer(scores, name, results, places, groups, scorer.higher_is_better)
        for prefix, numbers in groups.items():
            asked = [questions[number] for number in numbers]
            scores.metrics[fingerprint_of(f"{prefix}/{name}")] = _fingerprint(scorer, asked)
    for row, reply, place in zip(scores.table, replies, places, strict=True):
        row |= {"finish_reason": "stop" if reply.has_ended else "length", "record": place}
    return scores


def _fingerprint(scorer: LoadedScorer, questions: Sequence[Question]) -> int:
    """Hash all that decides a score but the model. Only a user's scorer reads other columns."""
    asked = [(question.key, len(question.conversation.messages)) for question in questions]
    rows = [repr(question.conversation.row) for question in questions] if scorer.source else []
    return int(digest(asked, sorted(rows), scorer.source)[:12], 16)


def _add_scorer(
    scores: AnswerScores,
    name: str,
    results: list[float | str],
    places: list[str],
    groups: Mapping[str, list[int]],
    higher_is_better: bool,
) -> None:
    numbers = [result for result in results if not isinstance(result, str)]
    failed = [number for number, result in enumerate(results) if isinstance(result, str)]
    # Leaving the failures out would flatter a model whose bad answers break the scorer. And where
    # lower is better, nothing says how bad the worst can be.
    worst = min([0.0, *numbers])
    has_score = bool(numbers) and (higher_is_better or not failed)
    if failed:
        outcome = f"They count as {worst:g}" if has_score else "It has no score"
        scores.warnings.append(
            f"the scorer {name} failed on {len(failed):,} of {len(results):,} answers, first on "
            f"{places[failed[0]]}: {results[failed[0]]}. {outcome}."
        )
    if name not in OUR_SCORERS:  # Also at 0, or MLflow would go on showing an earlier count.
        scores.metrics[f"{next(iter(groups))}/{name}_errors"] = len(failed)
    if not has_score:
        return
    filled = [worst if isinstance(result, str) else result for result in results]
    for prefix, members in groups.items():
        key, values = f"{prefix}/{name}", [filled[number] for number in members]
        scores.metrics[key] = fmean(values)
        if len(values) > 1:
            scores.metrics[f"{key}_stderr"] = stdev(values) / math.sqrt(len(values))
        scores.examples[key] = Examples(values, [1] * len(values))
        scores.higher_is_better[key] = higher_is_better


def _row(question: Question, reply: Reply) -> dict[str, Any]:
    asked = question.conversation.messages[:-1]
    turns = ["\n".join(texts_of(message)) for message in asked]
    if len(asked) > 1:
        turns = [f"{message['role']}: {turn}" for message, turn in zip(asked, turns, strict=True)]
    row = {"question": "\n".join(turns), "expected": question.expected, "answer": reply.text}
    return row | ({"with_reasoning": reply.whole} if reply.whole != reply.text else {})
