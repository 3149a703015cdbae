"""Generate the answers to held-out conversations, and score them."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, NamedTuple

from lilm_lightning.config.metrics import OUR_SCORERS, scorer_name, scorer_path
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.batches.questions import Question
from lilm_lightning.data.read.messages import texts_of
from lilm_lightning.data.token_cache import digest
from lilm_lightning.data.tokens.chat_format import FinalAnswer, format_of
from lilm_lightning.evaluation.scorers import Record, Scorer
from lilm_lightning.model import LilmModel, import_class
from lilm_lightning.model.decoding import decode
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.runs.scores import Examples

_FEWEST_NEW_TOKENS = 32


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


def load_scorers(names: Sequence[str]) -> dict[str, Scorer]:
    return {scorer_name(name): import_class(scorer_path(name)) for name in names}


def default_limit(questions: Sequence[Question]) -> int:
    """Give one limit for all answers, so that none is told how long it should be."""
    return max(2 * max(len(question.answer_ids) for question in questions), _FEWEST_NEW_TOKENS)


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
    scorers: Mapping[str, Scorer],
    tokenizer: Tokenizer,
) -> AnswerScores:
    """Score the replies of all sources together, and of each if there are several."""
    scores = AnswerScores(table=list(map(_row, questions, replies)))
    in_order = sorted(range(len(questions)), key=lambda number: questions[number].key)
    groups = {split: in_order}
    if len(sources := dict.fromkeys(question.source for question in questions)) > 1:
        for source in sources:
            groups[f"{split}/{source}"] = [n for n in in_order if questions[n].source == source]
    for prefix, numbers in groups.items():
        scores.metrics[f"{prefix}/answers"] = len(numbers)
        asked = [(questions[n].key, len(questions[n].conversation.messages)) for n in numbers]
        scores.metrics[f"{prefix}/answers_fingerprint"] = int(digest(asked)[:12], 16)

    parse = format_of(tokenizer).parse
    for name, scorer in scorers.items():
        results = []
        for question, reply in zip(questions, replies, strict=True):
            conversation = question.conversation
            row = copy.deepcopy(conversation.row or {"messages": conversation.messages})
            results.append(_call(scorer, reply.text, Record(row, question.expected, parse)))
        for row, result in zip(scores.table, results, strict=True):
            row[name] = None if isinstance(result, str) else result
            if isinstance(result, str):
                row[f"{name}_error"] = result
        _add_scorer(scores, name, results, groups, getattr(scorer, "higher_is_better", True))
    return scores


def _call(scorer: Scorer, answer: str, record: Record) -> float | str:
    """Give the score, or else what went wrong."""
    try:
        value = scorer(answer, record)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            return f"it returned {value!r:.80}, which is no finite number"
        return float(value)
    except (Exception, SystemExit) as error:  # A scorer may run the code that the model wrote.
        return f"{type(error).__name__}: {error}"[:300]


def _add_scorer(
    scores: AnswerScores,
    name: str,
    results: list[float | str],
    groups: Mapping[str, list[int]],
    higher_is_better: bool,
) -> None:
    numbers = [result for result in results if not isinstance(result, str)]
    failed = [place for place, result in enumerate(results) if isinstance(result, str)]
    # Leaving the failures out would flatter a model whose bad answers break the scorer.
    worst = min([0.0, *numbers]) if higher_is_better else max(numbers, default=0.0)
    if failed:
        outcome = f"They count as {worst:g}" if numbers else "It has no score"
        scores.warnings.append(
            f"the scorer {name} failed on {len(failed):,} of {len(results):,} answers, first on "
            f"{scores.table[failed[0]]['record']}: {results[failed[0]]}. {outcome}."
        )
    if name not in OUR_SCORERS:  # Also at 0, or MLflow would go on showing an earlier count.
        scores.metrics[f"{next(iter(groups))}/{name}_errors"] = len(failed)
    if not numbers:
        return
    filled = [worst if isinstance(result, str) else result for result in results]
    for prefix, places in groups.items():
        key, values = f"{prefix}/{name}", [filled[place] for place in places]
        scores.metrics[key] = fmean(values)
        if len(values) > 1:
            scores.metrics[f"{key}_stderr"] = stdev(values) / math.sqrt(len(values))
        scores.examples[key] = Examples(values, [1] * len(values))
        scores.higher_is_better[key] = bool(higher_is_better)


def _row(question: Question, reply: Reply) -> dict[str, Any]:
    asked = question.conversation.messages[:-1]
    turns = ["\n".join(texts_of(message)) for message in asked]
    if len(asked) > 1:
        turns = [f"{message['role']}: {turn}" for message, turn in zip(asked, turns, strict=True)]
    row = {
        "record": question.conversation.place,
        "question": "\n".join(turns),
        "expected": question.expected,
        "answer": reply.text,
        "finish_reason": "stop" if reply.has_ended else "length",
    }
    return row | ({"with_reasoning": reply.whole} if reply.whole != reply.text else {})
