"""`lightning validate` and `lightning test`, which score saved weights.

The scores get a run of their own, whose settings name the text.
"""

import sys

from lilm_lightning.callbacks.recorder import Recorder
from lilm_lightning.checkpoints.averaging import average_up_to
from lilm_lightning.config.arguments import Arguments
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.start.memory import require_memory
from lilm_lightning.start.resolve import new_run_facts
from lilm_lightning.training import slurm_job
from lilm_lightning.training.build import build_data, plan_new_run, prepare_experiment, read_request
from lilm_lightning.training.session import Session
from lilm_lightning.training.trainer import build_trainer


def score(command: str, arguments: Arguments) -> int:
    """Run `validate` or `test` as a command's flags say, and give the exit code."""
    with Session(requeues=False) as session:
        # The settings, and the weights to score.
        request = read_request(command, arguments)
        settings, checkpoint = request.settings, request.checkpoint
        if not (source := request.source):
            raise UserError(
                f"`lightning {command}` needs trained weights.\n"
                "Give --ckpt_path a checkpoint, a run folder or `last`, or set model.init_from."
            )
        if settings.average > 1 and not checkpoint:
            raise UserError("--average needs a run.\nGive it with --ckpt_path.")

        # The data and the model.
        data = build_data(request)
        split = "val" if command == "validate" else "test"
        if not data.has_split(split):
            raise UserError(f"There is no text to score.\nGive it with --data.{split} FILE.")
        trainer = build_trainer(settings)
        slurm_job.check_layout(trainer)
        require_memory(request, data, trainer)
        module, experiment = prepare_experiment(request, data)
        notes = data.notes()

        # The run for the scores, with what the weights had cost to train.
        facts = new_run_facts(request, experiment)
        recorder = Recorder()
        plan = recorder.plan = plan_new_run(request, facts, trainer)
        plan.name += f"-{command}"
        if tokens := source.tokens_seen:
            flops = source.flops_seen or tokens * module.model.flops_per_token(source.seq_len)
            plan.facts.scored_tokens, plan.facts.scored_flops = tokens, round(flops)
        if checkpoint and settings.average > 1:
            average = average_up_to(checkpoint, settings.average)
            module.start.other_weights = average.checkpoint.weights
            plan.name += average.suffix
            plan.facts.averaged_steps = list(average.steps)
            notes.append(f"Scoring {average}.")

        # Score.
        if notes and trainer.is_global_zero:
            print(redact("\n".join(notes)), file=sys.stderr, flush=True)
        ckpt_path = checkpoint.path if checkpoint else None
        session.score(command, trainer, module, data, ckpt_path, recorder, settings)
    return session.exit_code
