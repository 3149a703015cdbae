"""The `evaluate` section: generated answers and lm-eval tasks, as part of a validation or a test.

Both use a plain float32 model with the weights under validation, so they score alike in every
layout and precision. Whatever fails here is reported, and the run goes on.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lilm_lightning.callbacks.checkpointing import Checkpointing
from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.callbacks.step_counting import callbacks_of, is_due
from lilm_lightning.callbacks.step_metrics import as_tensors, log_exactly
from lilm_lightning.config.settings import Settings
from lilm_lightning.data import LilmDataModule, Tokenizer
from lilm_lightning.data.batches.questions import Question, questions_of
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.evaluation import answers
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.frozen import freeze, plain_weights
from lilm_lightning.redaction import redact
from lilm_lightning.release import score_record
from lilm_lightning.release.evaluation import Tasks
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.scores import write_directions, write_examples

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


class _Snapshot(NamedTuple):
    model: LilmModel
    tokenizer: Tokenizer
    seq_len: int


class Evaluate(Callback):
    """Scores answers at each validation or test, and runs the tasks when they are due.

    The ranks share the questions out. Only rank 0 runs the scorers and the tasks. Both are read
    as this is made, so that a fault in them costs no step.
    """

    def __init__(
        self,
        command: str,
        settings: Settings,
        trainer: Trainer,
        data: LilmDataModule,
        recorder: Recorder,
    ) -> None:
        self._trainer, self._data, self._recorder = trainer, data, recorder
        self._split, self._is_fitting = "test" if command == "test" else "val", command == "fit"
        self._settings = evaluate = settings.evaluate
        self._every = evaluate.every or settings.validate_every
        self._said: set[str] = set()
        self._scorers = answers.load_scorers(evaluate.answers)
        self._questions: dict[str, list[Question]] = {}
        try:
            self._questions = self._read_questions() if self._scorers else {}
        except UserError as error:
            if self._is_fitting:
                raise
            self._warn(str(error).replace("\n", " "))  # The loss can still be had.
        self._tasks: Tasks | None = None
        if evaluate.tasks and self._is_fitting and trainer.is_global_zero:
            folder = Path(evaluate.include_path).expanduser() if evaluate.include_path else None
            with isolate_rng():
                self._tasks = Tasks(evaluate.tasks, folder, evaluate.num_fewshot)
            of_study = RunFacts.from_tags(settings.tags).ranked_by
            for key, metric in ("keep_best", settings.keep_best), ("The study's metric", of_study):
                if metric and metric.startswith("eval/"):
                    self._tasks.require_metric(metric, key)

    def _read_questions(self) -> dict[str, list[Question]]:
        data, by_source = self._data, {}
        for name, text in data.scored_texts(self._split, None, is_fitting=self._is_fitting).items():
            found = questions_of(data, self._split, name, text)
            # By hash, since the start of a sorted file would not stand for the rest.
            chosen = sorted(range(len(found)), key=lambda n: found[n].key)[: self._settings.limit]
            by_source[name] = [found[number] for number in sorted(chosen)]
        if not any(by_source.values()):
            raise UserError(
                "evaluate.answers has no conversation to ask.\n"
                f"Give some as data.{self._split}, or set it to null."
            )
        return by_source

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Here any averaged weights are still in place, and the module has yet to log its scores.
        if trainer.sanity_checking:
            return
        module, step = cast("LilmModule", pl_module), trainer.global_step
        names = self._data.scored_texts(self._split, step, is_fitting=self._is_fitting)
        questions = [question for name in names for question in self._questions.get(name, ())]
        are_due = self._is_fitting and (trainer.should_stop or is_due(trainer, step, self._every))
        runs_tasks = self._settings.tasks and are_due
        if not (questions or runs_tasks):
            return
        with isolate_rng():
            snapshot = self._snapshot(module, step)
            if questions:
                scores = self._share(self._score_answers(snapshot, questions, step))
                module.scores |= scores
                self._stand_in_for_missing(scores)
            if runs_tasks:
                log_exactly(trainer, step, self._share(self._score_tasks(snapshot, step)))

    on_test_epoch_end = on_validation_epoch_end

    def _snapshot(self, module: "LilmModule", step: int) -> _Snapshot:
        """Make a model that is neither compiled nor sharded. Only sharded weights are copied."""
        data = self._data
        with torch.device("meta"):
            model = LilmModel(module.config)
        freeze(model, plain_weights(module.model), module.device)
        for callback in callbacks_of(self._trainer):
            if isinstance(callback, Checkpointing):  # A signal must not wait for all this work.
                model.register_forward_pre_hook(callback.write_if_signalled)
        tokenizer = data.tokenizers.at(step) if self._is_fitting else data.tokenizer
        return _Snapshot(model, tokenizer, data.timeline.after(step - 1).seq_len)

    def _score_answers(
        self, snapshot: _Snapshot, questions: list[Question], step: int
    ) -> dict[str, float]:
        trainer, tokenizer = self._trainer, snapshot.tokenizer
        limit = self._settings.max_new_tokens or answers.default_limit(questions)
        mine = questions[trainer.global_rank :: trainer.world_size]
        parts: list[Any] = [None] * trainer.world_size
        try:
            parts[trainer.global_rank] = answers.write_replies(
                snapshot.model, tokenizer, mine, limit
            )
        except Exception as error:  # Such as a lack of memory. The other ranks must hear of it.
            parts[trainer.global_rank] = f"{type(error).__name__}: {error}"
        if trainer.world_size > 1:
            dist.all_gather_object(parts, parts[trainer.global_rank])
        if failure := next((part for part in parts if isinstance(part, str)), None):
            self._warn(f"no answers at step {step}. {failure}")
        if failure or not trainer.is_global_zero:
            return {}
        replies = [parts[n % len(parts)][n // len(parts)] for n in range(len(questions))]
        scores = answers.score_replies(self._split, questions, replies, self._scorers, tokenizer)
        length = snapshot.model.config.max_seq_len
        if cut := sum(len(q.prompt) + len(q.answer_ids) > length + 1 for q in questions):
            self._warn(
                f"{cut:,} of {len(questions):,} conversations do not fit in max_seq_len "
                f"({length:,}), and are answered without their start."
            )
        for warning in scores.warnings:
            self._warn(f"at step {step}, {warning}")
        if run := self._recorder.run:
            run.write_table(f"answers-{self._split}-step-{step:07d}", scores.table)
            write_examples(run, step, scores.examples)
            write_directions(run, scores.higher_is_better)
        return scores.metrics

    def _score_tasks(self, snapshot: _Snapshot, step: int) -> dict[str, float]:
        if self._tasks is None:
            return {}
        try:
            scores = self._tasks.score(snapshot, limit=self._settings.limit, note=self._warn)
        except UserError as error:
            self._warn(f"no tasks at step {step}. {str(error).splitlines()[0]}")
            return {}
        if run := self._recorder.run:
            score_record.record_details(run, step, scores)
        return score_record.points(scores)

    def _share(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Give rank 0's metrics to every rank's callbacks, such as an EarlyStopping."""
        shared = dict(self._trainer.strategy.broadcast(metrics))
        self._trainer.callback_metrics.update(as_tensors(shared))
        return shared

    def _stand_in_for_missing(self, scores: Mapping[str, float]) -> None:
        """Show callbacks the worst score, since an EarlyStopping that finds none ends the run."""
        largest = torch.finfo(torch.float32).max
        for name, scorer in self._scorers.items():
            if (key := f"{self._split}/{name}") not in scores and self._recorder.run:
                worst = -largest if scorer.higher_is_better else largest
                self._trainer.callback_metrics[key] = torch.tensor(worst)

    def _warn(self, text: str) -> None:
        if self._trainer.is_global_zero and text not in self._said:
            self._said.add(text)
            print(f"warning: {printable(redact(text))}", file=sys.stderr, flush=True)
