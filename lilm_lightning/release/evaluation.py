"""Running lm-evaluation-harness, and reading its results as scores."""

import hashlib
import json
import logging
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lilm_lightning.checkpoints.averaging import Average
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.release.trained import LanguageModel
from lilm_lightning.runs.scores import Examples, with_endings

# Numbers that are recorded beside a task's scores, to say what was scored.
FINGERPRINT = "fingerprint"
AVERAGED_FROM = "averaged_from_step"
_BOOTSTRAP_DRAWS = 1000
_PER_UNIT_OF_TEXT = ("word_perplexity", "byte_perplexity", "bits_per_byte")
_CODE_LENGTHS = (*_PER_UNIT_OF_TEXT, "perplexity")


class Score(NamedTuple):
    value: float
    stderr: float | None
    examples: Examples | None = None
    higher_is_better: bool | None = None


# By task, then by metric.
Scores = dict[str, dict[str, Score]]


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


class Tasks:
    """Tasks of the harness, loaded once for any number of models."""

    def __init__(
        self, names: Sequence[str], include_path: Path | None = None, num_fewshot: int | None = None
    ) -> None:
        if not find_spec("lm_eval"):
            raise UserError("Benchmarks need lm-evaluation-harness.\nRun: pip install lm-eval")
        _quieten()
        self._num_fewshot = num_fewshot
        with redirect_stdout(sys.stderr):
            manager, found = _find_tasks(names, include_path)
            with _blaming_the_task():
                self._loaded = _load_tasks(manager, found, num_fewshot)

    def require_metric(self, metric: str, key: str) -> None:
        """Refuse a metric, named by the setting `key`, that none of the tasks gives."""
        known = []
        for name, task in self._loaded["tasks"].items():
            filters = [each["name"] for each in task.get_config("filter_list") or ()] or ["none"]
            leaves = [_leaf(each, by) for each in task.higher_is_better() for by in filters]
            known += [
                f"eval/{of}/{leaf}" for of in (name, *self._loaded["groups"]) for leaf in leaves
            ]
        if not any(with_endings(name, [metric]) for name in known):
            hint = suggestion(metric, known) or f"They give {', '.join(known[:10])}."
            raise UserError(f"{key} is {metric}, which the tasks do not give.\n{hint}")

    def score(
        self,
        trained: LanguageModel,
        *,
        limit: int | None = None,
        batch_size: int = 16,
        use_template: bool = True,
        tools: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        note: Callable[[str], None] = _note,
    ) -> Scores:
        """Run the tasks, and give their scores.

        A task's name gains whatever would make its scores incomparable, as in
        `arc_easy-chat-5shot-limit100`. docs/using-a-model.md lists these endings.
        """
        from lm_eval import evaluator

        from lilm_lightning.release.harness_model import HarnessModel

        is_chat = use_template and trained.tokenizer.chat is not None
        chat_ending = "-chat-tools" if tools else "-chat"
        for key, value in sorted((chat_template_kwargs or {}).items()):
            chat_ending += "-" + re.sub(r"\W+", "_", f"{key}_{value}".lower())
        if is_chat:  # Now, or the harness would be blamed for faulty tools.
            format_of(trained.tokenizer, chat_template_kwargs).prompt("?", tools)
        elif tools or chat_template_kwargs:
            raise UserError(
                "--tools and --chat_template_kwargs need a chat model that is asked in its "
                "template."
            )
        model = HarnessModel(trained, batch_size, tools, chat_template_kwargs)
        _seed(self._loaded["tasks"].values())
        with redirect_stdout(sys.stderr), _blaming_the_task():
            results = evaluator.evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=limit,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                apply_chat_template=is_chat,
                fewshot_as_multiturn=is_chat,
            )
        scores = {}
        for task in results["results"]:
            metrics, parts = dict(_scores_of(task, results)), _parts(task, results)
            flattered = [name for name in metrics if name.partition("-")[0] in _CODE_LENGTHS]
            if flattered and model.altered_tasks.intersection(parts):
                metrics = {name: score for name, score in metrics.items() if name not in flattered}
                note(
                    f"{task}: the tokens do not decode to the same text, as when a tokenizer "
                    f"lowercases. That would flatter {', '.join(flattered)}, so they are left out."
                )
            if not metrics:
                continue
            cut = sum(model.count_cut(part, results["samples"][part]) for part in parts)
            # A perplexity has no prompt, so the template plays no part in it.
            kinds = {results["configs"][part]["output_type"] for part in parts}
            name = task
            if is_chat and kinds != {"loglikelihood_rolling"}:
                name += chat_ending
            if self._num_fewshot is not None:
                shots = min(results["n-shot"][part] for part in parts)
                name += f"-asked{shots}" if cut and shots else f"-{shots}shot"
            if cut:
                name += f"-cut{trained.seq_len}"
            if limit:
                name += f"-limit{limit}"
            metrics[FINGERPRINT] = Score(_fingerprint(task, results, model.offered_tools), None)
            scores[name] = metrics
            if cut:
                total = sum(results["n-samples"][part]["effective"] for part in parts)
                note(
                    f"{name}: {cut:,} of {total:,} prompts did not fit, with their answers, in the "
                    f"{trained.seq_len:,} tokens that the model was trained on. They lost their "
                    "start, where any examples are."
                )
            if long := model.long_answers[task]:
                note(
                    f"{name}: {long:,} answers outgrew the model's {trained.seq_len:,} tokens, and "
                    "went on without their start. One that never ends its reasoning counts as "
                    "empty."
                )
            if unknown := model.unknown_bytes[task]:
                note(f"{name}: the tokenizer has no token for {unknown:,} bytes. Each cost 8 bits.")
        if not scores and model.altered_tasks:
            raise UserError(
                "No score is left.\nWith this tokenizer, use tasks that measure accuracy."
            )
        return scores


def of_average(scores: Scores, average: Average) -> Scores:
    """Mark the scores of a mean of several checkpoints as such."""
    if not average.suffix:
        return scores
    label = {AVERAGED_FROM: Score(average.steps[0], None)}
    return {task + average.suffix: metrics | label for task, metrics in scores.items()}


@contextmanager
def _blaming_the_task() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A task is a user's YAML, templates, code and data.
        raise UserError(
            f"The harness failed: {type(error).__name__}: {error}\n"
            "Check the task's YAML, and that its data can be reached. Relative paths in it "
            "start at the working folder. If memory ran out, lower --batch_size. If the chat "
            "template refuses the questions, give --no_template."
        ) from error


def _parts(task: str, results: dict[str, Any]) -> list[str]:
    """Give the tasks of a group, at any depth, or else the task itself."""
    members = results["group_subtasks"].get(task, [])
    return [part for member in members for part in _parts(member, results)] or [task]


def _quieten() -> None:
    import datasets
    import lm_eval.api.task

    # Forking a pool costs more than these few draws do.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    lm_eval.api.task.tqdm = partial(tqdm, desc="Reading a task", disable=None, leave=False)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()


def _find_tasks(tasks: Sequence[str], include_path: Path | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    if include_path:
        if not include_path.is_dir():
            raise UserError(f"There is no folder {include_path}. Check the include_path.")
        # Indexing the harness's thousands of tasks takes seconds, and a user's own need none.
        own = TaskManager(include_path=include_path, include_defaults=False)
        if set(tasks) <= set(own.all_subtasks):
            return own, list(dict.fromkeys(tasks))
    manager = TaskManager(include_path=include_path)
    names = []
    for task in tasks:
        if not (found := manager.match_tasks([task])):
            hint = suggestion(task, manager.all_tasks) or "`lm-eval ls tasks` lists them."
            raise UserError(f"There is no task {task!r}.\n{hint} An include_path adds your own.")
        names += found
    return manager, list(dict.fromkeys(names))


def _load_tasks(manager: Any, names: list[str], num_fewshot: int | None) -> Any:
    """Load tasks as the harness's command does, but without its survey of git and pip."""
    _seed([])
    loaded = manager.load(names)
    for task in loaded["tasks"].values():
        own = task.get_config("num_fewshot")
        # A task that says 0 has no place for examples, and neither has a perplexity.
        shots = own if num_fewshot is None or own == 0 else num_fewshot
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            shots = 0
        task.set_config(key="num_fewshot", value=shots or 0)
    return loaded


def _seed(tasks: Iterable[Any]) -> None:
    """Seed as the harness's command does, so that every model is asked the same."""
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    for task in tasks:
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


def _scores_of(task: str, results: dict[str, Any]) -> Iterator[tuple[str, Score]]:
    values = results["results"][task]
    samples = [doc for part in _parts(task, results) for doc in results["samples"].get(part, [])]
    for key, value in values.items():
        metric, _, answer_filter = key.partition(",")
        if not answer_filter or metric.endswith("_stderr") or not isinstance(value, Real):
            continue
        stderr = values.get(f"{metric}_stderr,{answer_filter}")
        documents = [doc.get(metric) for doc in samples if doc["filter"] == answer_filter]
        if metric in _PER_UNIT_OF_TEXT and not isinstance(stderr, Real):
            stderr = _stderr_per_unit(metric, float(value), documents)
        yield (
            _leaf(metric, answer_filter),
            Score(
                float(value),
                float(stderr) if isinstance(stderr, Real) else None,
                _examples(metric, float(value), documents),
                results["higher_is_better"].get(task, {}).get(metric),
            ),
        )


def _leaf(metric: str, answer_filter: str) -> str:
    return metric if answer_filter == "none" else f"{metric}-{answer_filter}"


def _examples(metric: str, value: float, documents: list[Any]) -> Examples | None:
    """Give each document's part in a score, if the score is their mean or their bits per byte."""
    if not documents:
        return None
    if all(isinstance(document, Real | np.bool_) for document in documents):
        examples = Examples(list(map(float, documents)), [1] * len(documents))
    elif metric == "bits_per_byte" and all(isinstance(each, tuple) for each in documents):
        bits = [-likelihood / math.log(2) for likelihood, _ in documents]
        examples = Examples(bits, [size for _, size in documents])
    else:
        return None
    is_their_ratio = math.isclose(sum(examples.sums), value * sum(examples.counts))
    return examples if is_their_ratio else None


def _fingerprint(task: str, results: dict[str, Any], tools: dict[Any, dict[Any, Any]]) -> float:
    """Hash a task's questions and answers to a number, which can be recorded beside its scores."""
    asked = [(doc["arguments"], doc["target"]) for doc in results["samples"].get(task, [])]
    asked += sorted(tools.get(task, {}).items())
    members = sorted(results["group_subtasks"].get(task, []))
    parts = [_fingerprint(part, results, tools) for part in members]
    digest = hashlib.sha256(json.dumps([asked, parts], default=str).encode()).digest()
    return float(int.from_bytes(digest[:6]))


def _stderr_per_unit(metric: str, value: float, documents: list[Any]) -> float | None:
    """Estimate the standard error of a ratio of sums over documents, by the delta method."""
    if len(documents) < 2 or not all(isinstance(document, tuple) for document in documents):
        return None
    likelihoods, units = np.array(documents, dtype=np.float64).T
    residuals = likelihoods - units * likelihoods.sum() / units.sum()
    nats = float(residuals.std(ddof=1) * math.sqrt(len(units)) / units.sum())
    return nats / math.log(2) if metric == "bits_per_byte" else nats * value
