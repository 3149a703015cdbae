"""Scoring a model and its quantised copy on what `validate` or `test` would give them.

It needs no Trainer and makes no run. A large text is sampled, so the time has a bound.
"""

import math
from pathlib import Path

import torch

from lilm_lightning.data import IGNORE_INDEX
from lilm_lightning.data.batches.loaders import EvalLoader
from lilm_lightning.data.batches.prompt_rows import has_no_answers
from lilm_lightning.data.batches.questions import questions_of
from lilm_lightning.data.batches.selection import EvalText, StoredSelection
from lilm_lightning.errors import UserError
from lilm_lightning.evaluation import answers
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.objective import evaluation_losses
from lilm_lightning.redaction import redact
from lilm_lightning.release.export.quantisation_cost import Change, Cost
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.runs.scores import Examples
from lilm_lightning.training.build import build_data, read_request

#: About how many tokens each model reads for a loss, and how many it reads and writes for answers.
MOST_TOKENS = 2**16
_BATCH_TOKENS = 1024
_ADVICE = "--held_out FILE gives text or conversations to measure it on."

Texts = dict[str, EvalText]


def quantisation_cost(trained: TrainedModel, text: str | None, rounded: LilmModel) -> Cost:
    """Compare the two on `text`, or by default on the run's validation text if it can be had."""
    try:
        return _Comparison(trained, rounded, text).cost()
    except (UserError, OSError) as error:
        if text:
            raise
        return Cost(notes=[f"The cost of quantising was not measured: {_cause(error)} {_ADVICE}"])


class _Comparison:
    def __init__(self, trained: TrainedModel, rounded: LilmModel, text: str | None) -> None:
        self._trained, self._models = trained, (trained.model, rounded)
        command, self._split = ("test", "test") if text else ("validate", "val")
        pinned = trained.checkpoint.pinned
        # In full, as a run may have the name of an export's folder.
        given = Path(pinned).absolute() if Path(pinned).exists() else pinned
        flags = [f"--ckpt_path={given}", "--trainer.precision=32-true"]
        request = read_request(command, flags + [f"--data.test={text}"] * bool(text))
        self._evaluate, self._data = request.settings.evaluate, build_data(request)
        self._cost = Cost()

    @torch.no_grad()
    def cost(self) -> Cost:
        first, later = self._texts()
        self._add_loss("loss", first, self._data.seq_len)
        self._add_loss("later_stage_loss", later, self._trained.seq_len)
        if self._evaluate.answers:
            try:
                self._add_answers(first | later)
            except (UserError, OSError, ValueError) as error:  # The last is a scorer's import.
                self._cost.notes.append(f"The answers were not scored: {_cause(error)} {_ADVICE}")
        elif any(map(has_no_answers, (first | later).values())):
            self._cost.notes.append(
                "Prompts without answers have no loss to measure, and the run has no "
                f"evaluate.answers to score them. {_ADVICE}"
            )
        if not (self._cost.changes or self._cost.notes):
            raise UserError("The held-out text has nothing to score.")
        return self._cost

    def _texts(self) -> tuple[Texts, Texts]:
        """Give the texts of the split's loss, and the conversations that later stages held out."""
        data, history = self._data, self._trained.checkpoint.history
        if not data.has_split(self._split):
            raise UserError("The model comes with no held-out text.")
        if self._split == "val" and data.holds_out and history and history.hold_out:
            # The checkpoint's own copy, which spares reading the corpus and outlives it.
            first, later = (
                {text.name: StoredSelection(text, data.tokenizer) for text in texts}
                for texts in (history.hold_out, history.later_hold_out)
            )
            return dict(first), dict(later)
        data.tokenizers.ask_servers()
        if data.tokenizer.vocab_size > self._trained.tokenizer.vocab_size:
            raise UserError("The held-out text has conversations, and this is no chat model.")
        return data.scored_texts(self._split, None, is_fitting=False), {}

    def _add_loss(self, metric: str, texts: Texts, seq_len: int) -> None:
        # The loader needs something to score, which a source of conversations may lack.
        scored = [t for t in texts.values() if not t.is_packed or t.loss_mask(0, len(t)).any()]
        scored = [text for text in scored if not has_no_answers(text)]
        if not scored:
            return
        isolates = self._data.isolate_documents
        sizes = scored, seq_len, max(_BATCH_TOKENS // seq_len, 1)
        whole = EvalLoader(*sizes, isolate_documents=isolates)
        # The first of so many ranks gets batches from all over each source.
        share = math.ceil(len(whole) * whole.rows * seq_len / MOST_TOKENS)
        sample = EvalLoader(*sizes, world_size=share, isolate_documents=isolates)
        counts: list[float] = []
        before, after = Examples([], counts), Examples([], counts)
        for batch in sample:
            if count := int((batch["targets"] != IGNORE_INDEX).sum()):
                counts.append(count)
                for examples, model in zip((before, after), self._models, strict=True):
                    examples.sums.append(float(evaluation_losses(model, batch).double().sum()))
        if counts:
            tokens = f"{sum(counts):,} tokens"
            scope = f"{tokens}, 1 batch in {share:,}" if share > 1 else f"all {tokens}"
            self._cost.changes[metric] = Change.between(before, after, scope)

    def _add_answers(self, texts: Texts) -> None:
        data, split, tokenizer = self._data, self._split, self._trained.tokenizer
        scorers = answers.load_scorers(self._evaluate.answers)
        found = [q for name, text in texts.items() for q in questions_of(data, split, name, text)]
        if not found:
            raise UserError("The held-out text has no conversation.")
        limit = self._evaluate.max_new_tokens or answers.default_limit(found)
        longest = limit + max(len(question.prompt) for question in found)
        # By hash, since the start of a sorted file would not stand for the rest.
        asked = sorted(found, key=lambda question: question.key)[: math.ceil(MOST_TOKENS / longest)]
        replies = [answers.write_replies(model, tokenizer, asked, limit) for model in self._models]
        before, after = (
            answers.score_replies(split, asked, each, scorers, tokenizer) for each in replies
        )
        scope = f"{len(asked):,} of {len(found):,} conversations"
        for name in scorers:
            if (key := f"{split}/{name}") in before.examples.keys() & after.examples.keys():
                pair = before.examples[key], after.examples[key]
                self._cost.changes[name] = Change.between(*pair, scope)
        for when, scores in ("Before", before), ("After", after):
            self._cost.notes += [f"{when} quantising, {warning}" for warning in scores.warnings]


def _cause(error: Exception) -> str:
    """Give an error's first line. The rest is advice for another command."""
    first: str = redact(str(error)).partition("\n")[0]
    return f"{first.rstrip('.')}."
