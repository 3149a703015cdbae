"""From a command's arguments to something that can be trained or scored."""

from functools import partial

from lightning.pytorch import Trainer

from lilm_lightning.config import run_choice
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.errors import UserError
from lilm_lightning.training import summary
from lilm_lightning.training.callbacks.recorder import Recorder
from lilm_lightning.training.procedure import Fit, Launch, score
from lilm_lightning.training.step_counting import planned_steps


def fit(arguments: list[str]) -> int:
    procedure = Fit()
    experiment = Experiment("fit", arguments)
    trainer = experiment.build_trainer(procedure.callbacks(experiment.config), [procedure.logger])
    return procedure.run(trainer, partial(_prepare_fit, experiment, trainer))


def _prepare_fit(experiment: Experiment, trainer: Trainer) -> Launch:
    data, origin = experiment.datamodule, experiment.origin
    data.accumulation(trainer.world_size)
    module = experiment.build_module()
    data.prepare("fit")
    steps = planned_steps(trainer.max_steps, trainer.max_epochs, data)
    plan, reasons = run_choice.training_run(experiment, module, str(trainer.precision), steps)
    if plan.continues and origin and trainer.is_global_zero:
        plan.continues.claim()
        origin.require_still_newest()
    return Launch(
        module,
        data,
        None if experiment.config.trainer.fast_dev_run else plan,
        origin.path if origin else None,
        reasons + summary.opening(trainer, module, data, steps),
        experiment.command_line.resuming,
    )


def evaluate(command: str, arguments: list[str]) -> int:
    """`validate` or `test`. The scores get a run of their own, whose params name the text."""
    recorder = Recorder()
    experiment = Experiment(command, arguments)
    data, origin = experiment.datamodule, experiment.origin
    if origin is None and not experiment.config.model.init_from:
        raise UserError(
            f"`lightning {command}` needs trained weights.\n"
            "Give --ckpt_path a checkpoint, a run folder or `last`, or set model.init_from."
        )
    split = "val" if command == "validate" else "test"
    if not data.has_split(split):
        raise UserError(f"There is no text to score.\nGive it with --data.{split} FILE.")
    trainer = experiment.build_trainer([recorder], [])
    module = experiment.build_module()
    data.prepare("validate" if command == "validate" else "test")
    plan = run_choice.new_run(experiment, module, str(trainer.precision))
    plan.name += f"-{command}"
    score(
        command,
        trainer,
        recorder,
        Launch(module, data, plan, origin.path if origin else None, [], str),
    )
    return 0
