"""From a command's arguments to something that can be trained or scored."""

import json
import sys

from lightning.pytorch import Trainer

from lilm_lightning.callbacks.recorder import Recorder, RecordLogger
from lilm_lightning.checkpoints import retention
from lilm_lightning.checkpoints.averaging import average_up_to
from lilm_lightning.checkpoints.weights import ReplacingWeights
from lilm_lightning.config import capacity, run_choice, stage_edits
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.errors import UserError
from lilm_lightning.training import summary
from lilm_lightning.training.session import Session


def fit(arguments: list[str]) -> int:
    with Session() as session:
        experiment, recorder = Experiment("fit", arguments), Recorder()
        experiment.settle_length()
        trainer = experiment.build_trainer([], [RecordLogger(recorder)])
        try:
            _prepare_fit(experiment, trainer, recorder)
        except (run_choice.AlreadyComplete, run_choice.AlreadyTrained) as done:
            print(done)
            return 0
        session.resume_command, config = experiment.command_line.resuming, experiment.config
        path = experiment.checkpoint.path if experiment.checkpoint else None
        saves = config.trainer.enable_checkpointing is not False
        module, data = experiment.module, experiment.datamodule
        session.fit(trainer, module, data, path, recorder, config, saves=saves)
    return session.exit_code


def _prepare_fit(experiment: Experiment, trainer: Trainer, recorder: Recorder) -> None:
    data, checkpoint, weights = experiment.datamodule, experiment.checkpoint, experiment.weights
    capacity.require_room(experiment.settings(), data, trainer, trains=True)
    data.accumulation(trainer.world_size)
    # Preparing can take long enough for a run that is still training to delete the file.
    if checkpoint and checkpoint.run and checkpoint.run.status() == "RUNNING":
        retention.pin(checkpoint.path)
    if weights:
        retention.pin(weights.path)
    data.tokenizers.ask_servers()
    experiment.build_module()
    notes = stage_edits.go_back_if_stages_changed(experiment)
    module, checkpoint, data = experiment.module, experiment.checkpoint, experiment.datamodule
    data.prepare("fit")
    module.check_mixers(data, trainer.strategy.root_device)
    if experiment.weights:
        experiment.first_weights.require_unchanged()
    plan, reasons = run_choice.training_run(experiment, str(trainer.precision))
    if (start := checkpoint or experiment.weights) and not plan.continues:
        retention.pin(start.path)
    if checkpoint and plan.continues and trainer.is_global_zero:
        plan.continues.claim()
        if not checkpoint.is_newest():
            raise UserError(
                f"Another process has just written to {plan.continues.path}. Try again."
            )
        for step, path in plan.continues.checkpoints().items():
            if step > checkpoint.step:  # Retention would count it among the newest.
                path.replace(path.with_suffix(".damaged"))
    course = experiment.course()
    notes += [*reasons, *experiment.resumption.notes, *data.notes(), *course.warnings()]
    notes += _on_scaled_rates(experiment)
    recorder.plan = None if experiment.config.trainer.fast_dev_run else plan
    notes += summary.opening(trainer, module, data, course.steps, plan.first_step)
    if trainer.is_global_zero:
        print("\n".join(notes), file=sys.stderr)


def _on_scaled_rates(experiment: Experiment) -> list[str]:
    """Weights that exist have the scale that they began with, whatever the settings now say."""
    module, checkpoint, weights = experiment.module, experiment.checkpoint, experiment.weights
    saved = checkpoint.config if checkpoint else weights.config() if weights else {}
    init = saved.get("init", "fixed") if saved else module.config.init
    optimizer = experiment.settings()["model"]["optimizer"]["class_path"]
    if not optimizer.endswith(".ScaledMuon") or init == "scaled":
        return []
    fix = "Use AdamW or Muon" if saved else "Set that"
    return [
        "warning: ScaledMuon's rates are for weights that began with `model.config.init: scaled`, "
        f"and are far too high for these. {fix}."
    ]


def evaluate(command: str, arguments: list[str]) -> int:
    """`validate` or `test`. The scores get a run of their own, whose params name the text."""
    recorder = Recorder()
    experiment = Experiment(command, arguments)
    data, checkpoint = experiment.datamodule, experiment.checkpoint
    if checkpoint is None and experiment.weights is None:
        raise UserError(
            f"`lightning {command}` needs trained weights.\n"
            "Give --ckpt_path a checkpoint, a run folder or `last`, or set model.init_from."
        )
    split = "val" if command == "validate" else "test"
    if not data.has_split(split):
        raise UserError(f"There is no text to score.\nGive it with --data.{split} FILE.")
    trainer = experiment.build_trainer([], [])
    capacity.require_room(experiment.settings(), data, trainer, trains=False)
    data.tokenizers.ask_servers()
    module = experiment.build_module()
    data.prepare(command)
    notes, count = data.notes(), experiment.config.average
    if count > 1 and not checkpoint:
        raise UserError("--average needs a run.\nGive it with --ckpt_path.")
    plan = run_choice.new_run(experiment, str(trainer.precision))
    plan.name += f"-{command}"
    plan.tags |= _training_cost(experiment)
    if checkpoint and count > 1:
        average = average_up_to(checkpoint, count)
        trainer.strategy.checkpoint_io = ReplacingWeights(average.checkpoint.weights)
        plan.name += average.suffix
        plan.tags["average.steps"] = json.dumps(average.steps)
        notes.append(f"Scoring {average}.")
    path = checkpoint.path if checkpoint else None
    recorder.plan = plan
    print("\n".join(notes), file=sys.stderr)
    with Session(requeues=False) as session:
        session.score(command, trainer, module, data, path, recorder)
    return session.exit_code


def _training_cost(experiment: Experiment) -> dict[str, str]:
    """What the run of the scored weights had spent on them, where that is known."""
    saved = experiment.checkpoint or (experiment.weights.checkpoint if experiment.weights else None)
    if not (saved and saved.tokens_seen):
        return {}
    model = experiment.module.model
    flops = saved.flops_seen or saved.tokens_seen * model.flops_per_token(saved.seq_len)
    return {"scored.tokens": str(saved.tokens_seen), "scored.flops": str(round(flops))}
