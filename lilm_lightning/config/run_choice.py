"""Deciding which run a command writes to."""

import copy
import hashlib
import json
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.retention import Retention
from lilm_lightning.config import identity
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.errors import UserError
from lilm_lightning.training import LilmModule
from lilm_lightning.training.callbacks.recorder import RunPlan
from lilm_lightning.training.hardware import flops_per_token
from lilm_lightning.training.procedure import AlreadyComplete


def new_run(experiment: Experiment, module: LilmModule, precision: str) -> RunPlan:
    given = experiment.settings()
    fingerprints = experiment.datamodule.fingerprints()
    # The record has the precision that was used. A checkpoint leaves it to the next machine.
    resolved = copy.deepcopy(given)
    resolved["trainer"]["precision"] = precision
    tags = {
        **experiment.config.tags,
        "command": experiment.command,
        "model.parameters": str(sum(parameter.numel() for parameter in module.parameters())),
        "model.flops_per_token": str(flops_per_token(module.model, experiment.datamodule.seq_len)),
        "data.tokenizer.fingerprint": experiment.datamodule.tokenizer.fingerprint,
    }
    for split, sources in fingerprints.items():
        tags[f"data.{split}.fingerprint"] = json.dumps(sources)
    for split, sources in experiment.datamodule.text_fingerprints().items():
        tags[f"data.{split}.text_fingerprint"] = json.dumps(sources)
    if origin := experiment.origin:
        resolved["ckpt_path"] = tags["parent.checkpoint"] = str(origin.path.resolve())
        if parent := origin.experiment.get("run"):
            tags["parent.run"] = parent
            tags["parent.experiment"] = _experiment_hash(origin)
    return RunPlan(
        experiment.root,
        given["name"],
        resolved,
        {"settings": given, "fingerprints": fingerprints},
        tags,
        retention=Retention(experiment.config.keep_checkpoints),
        first_step=origin.step if origin else 0,
        use_mlflow=given["trainer"]["logger"] is not False,
    )


def _experiment_hash(origin: Checkpoint) -> str:
    """The same for checkpoints whose runs differ only in their name and seed."""
    settings = identity.deciding(origin.settings) | {"name": None, "seed_everything": None}
    start, precision = (
        origin.settings["model"]["init_from"],
        origin.settings["trainer"]["precision"],
    )
    whole = [settings, start, precision, origin.step, origin.experiment["fingerprints"]]
    return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()[:16]


def training_run(
    experiment: Experiment, module: LilmModule, precision: str, steps: int
) -> tuple[RunPlan, list[str]]:
    """The run for a `fit`, and the lines that tell the user why."""
    plan, origin = new_run(experiment, module, precision), experiment.origin
    for source, epochs in experiment.datamodule.epochs_per_source(steps).items():
        plan.tags[f"data.epochs.{source}"] = f"{epochs:.4g}"
    if origin is None:
        return plan, []

    changed = {}
    if origin.experiment:
        changed = identity.differences(origin.settings, plan.experiment["settings"])
        _refuse_altered_corpus(origin, plan.experiment)
    if origin.run and not changed:
        # A callback such as EarlyStopping can finish a run ahead of its last step.
        is_newest = origin.step == max(origin.run.checkpoints())
        if origin.step >= steps or (is_newest and origin.run.info().status == "FINISHED"):
            raise AlreadyComplete(
                origin.run, ended_early=origin.step < steps, use_mlflow=plan.use_mlflow
            )
        plan.continues = origin.run
        plan.settings.pop("ckpt_path")
        plan.tags = dict(experiment.config.tags)
        return plan, [f"Continuing {origin.run.path} from step {origin.step}."]

    lines = [f"  {key}: {old} -> {new}" for key, (old, new) in changed.items()]
    if origin.step >= steps:
        raise UserError(
            "\n".join(
                [
                    f"{origin.path} is at step {origin.step}, and this run would end at {steps}.",
                    *lines,
                    "Raise trainer.max_steps, take an earlier checkpoint, or drop --ckpt_path.",
                ]
            )
        )
    reason = ", as these settings changed:" if changed else "."
    return plan, [f"Starting a new run from {origin.path}{reason}", *lines]


def _refuse_altered_corpus(origin: Checkpoint, now: dict[str, Any]) -> None:
    """Other data under another setting is a new experiment. Under the same, it is an accident."""
    changed = identity.differences(origin.settings, now["settings"])
    holds_out = not (origin.settings["data"]["val"] and now["settings"]["data"]["val"])

    def is_set_alike(split: str) -> bool:
        # The hold-out ties the splits together, so a setting of one changes both.
        keys = ("data.train", "data.val") if holds_out else f"data.{split}"
        return not any(key.startswith(keys) for key in changed)

    lines = [
        f"  data.{split}, {name}: fingerprint {saved} then, {current.get(name)} now"
        for split, current in now["fingerprints"].items()
        if is_set_alike(split)
        for name, saved in origin.experiment["fingerprints"].get(split, {}).items()
        if saved != current.get(name)
    ]
    if lines:
        raise UserError(
            "\n".join(
                [
                    f"The corpus has changed since {origin.path} was saved:",
                    *lines,
                    "Restore the files, or put the new text under a new path to start a new run.",
                ]
            )
        )
