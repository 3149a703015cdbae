"""What a command prints: which weights train, and at its end the results, spikes and outputs."""

import shlex
from collections.abc import Mapping
from itertools import accumulate

from lilm_lightning.callbacks.spikes import Spike, checkpoint_before, spikes_of
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.retention import best_steps
from lilm_lightning.config.metrics import kind_of
from lilm_lightning.data import Tokenizer
from lilm_lightning.escaping import aligned
from lilm_lightning.model import LilmModel
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import higher_is_better, logged_names

_MOST_SPIKES_LISTED = 10
_OF_TRAINING = {"train/loss": "score", "train/tokens": "count", "train/skipped_steps": "count"}


def describe_tuning(model: LilmModel, source: Checkpoint | None, tokenizer: Tokenizer) -> list[str]:
    """Say how much of a partly frozen model trains, and warn of what it may fail to learn."""
    if not model.tuning:
        return []
    trained = model.count_trained()
    lines = [f"Training {trained:,} parameters, or {trained / model.count_parameters():.2%}."]
    if source is None:
        return [*lines, "warning: the frozen weights are random. Give model.init_from."]
    is_base_model = source.kind == "imported" and not source.tokenizer.own_template
    if is_base_model and tokenizer.chat and not model.head.weight.requires_grad:
        tables = "embed_tokens" if model.lm_head is None else "embed_tokens and lm_head"
        lines.append(
            f"warning: {source} has no chat template, so it may never have learned the control "
            f"tokens, and its answers may not end. Add {tables} to model.train_only."
        )
    return lines


def describe_results(metrics: Mapping[str, float]) -> list[str]:
    """List the last loss and the scores, in aligned lines."""
    rows = []
    for key, value in metrics.items():
        kind = _OF_TRAINING.get(key) or kind_of(key)
        if kind in (None, "label") or (key.endswith(("skipped_steps", "_errors")) and not value):
            continue
        text = f"{value:,.0f}" if kind == "count" else f"{value:.4f}"
        if (error := metrics.get(f"{key}_stderr")) is not None:
            text += f" (standard error {error:.4f})"
        rows.append((f"  {key}", text))
    return aligned(rows, "<<")


def loss_spikes(run: RunFolder) -> list[str]:
    """List the run's spikes, each with a command to read its batch and one to skip it."""
    found = spikes_of(run)
    lines = ["Loss spikes, with commands to read each and to go on without it:"] if found else []
    for spike in found[:_MOST_SPIKES_LISTED]:
        steps = (
            f"s {spike.first} to {spike.last}" if spike.last > spike.first else f" {spike.first}"
        )
        inspect = ["lightning", "inspect", "--ckpt_path", str(run.path), "--step", str(spike.peak)]
        lines.append(f"  step{steps}: {spike.loss:.2f}, up from {spike.usual_loss:.2f}")
        lines += [f"    {shlex.join(inspect)}", f"    {_command_to_skip(spike, run)}"]
    if unlisted := found[_MOST_SPIKES_LISTED:]:
        lines.append(f"  and {len(unlisted)} more, which the metric spike/loss shows")
    return lines


def _command_to_skip(spike: Spike, run: RunFolder) -> str:
    if not (before := checkpoint_before(spike, run)):
        return "No checkpoint comes before it. With a lower checkpoint_every, one would."
    step, path = before
    flags = ["--ckpt_path", str(path), "--data.skip_batches", str(spike.last - step)]
    return shlex.join(["lightning", "fit", *flags])


def describe_outputs(run: RunFolder) -> list[str]:
    saved = run.checkpoints()
    place = f"Checkpoint: {saved[max(saved)]}" if saved else f"Run folder: {run.path}"
    return [*loss_spikes(run), *_describe_best(run), place]


def _describe_best(run: RunFolder) -> list[str]:
    """Name the best checkpoint by `keep_best` or the study's metric, of the last stage if any."""
    metric, saved = run.facts().ranked_by, run.checkpoints()
    if not (metric and saved):
        return []
    stages = run.settings().get("stages") or {}
    ends = list(accumulate(stage["steps"] for stage in stages.values()))
    names = logged_names(run, metric)
    best = [(step, name) for name in names for step in best_steps(run, name, list(saved), ends)]
    if not best:
        return [f"warning: no checkpoint has {metric}, so the best by val/loss was kept."]
    step, name = max(best)
    word = "Highest" if higher_is_better(name, [run]) else "Lowest"
    return [f"{word} {name}: {run.metrics.curve(name)[step]:.4f}, in {saved[step]}"]
