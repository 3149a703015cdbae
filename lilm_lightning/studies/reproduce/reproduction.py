"""`lightning reproduce`, from a run's record to the report.

It is `fit` with the recorded settings under the user's own, and with a check before the first step
that the two are one experiment. Every rank runs all of this, and only rank 0 reports.
"""

import re
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lilm_lightning.atomic import write_text
from lilm_lightning.checkpoints.finding import find_run, mlflow_run_id
from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.config.layers import given_keys
from lilm_lightning.config.parser import peek
from lilm_lightning.config.settings import has_role
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.redaction import redact
from lilm_lightning.runs import recipe
from lilm_lightning.runs.identity import ORIGIN, Experiment, differences, is_condition
from lilm_lightning.runs.mlflow.background import BackgroundSync
from lilm_lightning.runs.original import Original
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.start.repeat import changed_data, edited_code
from lilm_lightning.start.request import Request
from lilm_lightning.studies.reproduce import first_weights, nearness
from lilm_lightning.studies.reproduce.recorded_files import importing_from, template_file
from lilm_lightning.studies.reproduce.recorded_settings import is_own, recorded_settings
from lilm_lightning.training.build import read_request
from lilm_lightning.training.fit import train
from lilm_lightning.training.session import Session

_SUFFIX = "-reproduced"


def reproduce(run: str, line: CommandLine, *, trust_code: bool) -> int:
    """Train `run` again with the user's files and flags on top, and give the exit code."""
    with Session() as session, ExitStack() as held:
        original = _read_original(run, line)
        is_trusted = trust_code or is_own(original)
        _put_record_under(line, original, is_trusted=is_trusted)
        kept = original.recipe if is_trusted else None
        starred = held.enter_context(importing_from(kept)) if kept else []
        request = read_request("fit", line)

        notes = first_weights.check_first_weights(original, request)
        notes += [f"{name}: it ran with stars in place of its secrets" for name in starred]
        request.notes += [f"warning: {printable(note)}" for note in notes]
        session.resume_command = partial(_resume_command, request)
        again = train(session, request, partial(_check, original, notes))
        if again:
            first_step = request.checkpoint.step if request.checkpoint else 0
            report = nearness.report(original, Original.of_folder(again), first_step, notes)
            print(f"\n{redact(report)}", end="", flush=True)
            write_text(again.artifacts / "reproduction.txt", redact(report))
            if request.settings.trainer["logger"] is not False:
                BackgroundSync(again).finish()
    return session.exit_code


def _read_original(run: str, line: CommandLine) -> Original:
    """Read the record of a run that trained, and refuse any other."""
    if run_id := mlflow_run_id(run):
        from lilm_lightning.runs.mlflow.download import download_original

        original = download_original(run_id)
    else:
        asked = peek(line.layers)
        folder = RunFolder.owning(Path(run)) or find_run(run, asked.root, None, False, False)
        original = Original.of_folder(folder)
    facts = original.facts
    if facts.command == "sweep":
        raise UserError(f"{original.shown} is a study.\nGive one of its runs.")
    if facts.command not in ("fit", None):
        scored = original.settings.get("ckpt_path")
        raise UserError(
            f"{original.shown} is from `lightning {printable(facts.command)}`, and trained nothing."
            f"\nGive the run that it scored{f', of {printable(str(scored))}' if scored else ''}."
        )
    has_sections = all(isinstance(original.settings.get(key), dict) for key in ("model", "trainer"))
    if not (has_sections and facts.fingerprints.get("train")):
        raise UserError(
            f"The record of {original.shown} lacks its settings or the hashes of its data.\n"
            "Give the run's folder, or train on its config.yaml unchecked with `lightning fit`."
        )
    return original


def _put_record_under(line: CommandLine, original: Original, *, is_trusted: bool) -> None:
    """Make the recorded settings the lowest layer of a command line."""
    layer = recorded_settings(original, line.flags, is_trusted=is_trusted)
    # Under the original's name, it would take that one's place for `--ckpt_path NAME`.
    name = re.sub(r"[^\w .=+-]", "_", str(original.settings.get("name") or "lilm"))
    layer["name"] = name.removesuffix(_SUFFIX) + _SUFFIX
    layer["tags"] = {first_weights.REPRODUCES: original.id}
    if original.recipe and (template := original.recipe.chat_template):
        layer["data"]["chat_template"] = str(template_file(template))
    given = given_keys(line.layers)
    start = first_weights.starting_layer(original, given, peek(line.layers).root)
    line.file_layers[:0] = [layer, start]
    # As with a flag, a branch then does not upload because its parent did.
    line.flags.setdefault("upload_checkpoints", given.get("upload_checkpoints", False))


def _check(
    original: Original, notes: list[str], request: Request, experiment: Experiment
) -> list[str]:
    """Refuse to train another experiment than the original. It adds to the report's `notes`."""
    changed = differences(original.experiment, experiment, ignoring=(*ORIGIN, "code"))
    if settings := [
        f"  {key}: {before} -> {after}"
        for key, (before, after) in changed.items()
        if not (has_role(key, "content") or is_condition(key))
    ]:
        raise _refusal(
            f"These settings would make it another experiment than {original.shown}:",
            settings,
            "Drop them, or train that with `lightning fit` from the run's config.yaml.",
        )
    mixtures = [f"{key}: another mixture" for key in changed if has_role(key, "content")]
    if sources := changed_data(original.facts, experiment.facts) or mixtures:
        advice = "Restore it, or say where it is now, as with --data.train.NAME.path PATH."
        if not original.recipe:
            advice += " If it is as it was, the run's release read it otherwise: use that one."
        raise _refusal(
            f"The data is not what {original.shown} read:",
            [f"  {source}" for source in sources],
            advice,
        )
    edited = [f"{key}: its source code" for key in edited_code(original, experiment)]
    if edited and not original.recipe:
        is_fetched = original.folder and original.mlflow_run_id  # Its artifacts stayed in MLflow.
        way = f", or give runs:/{original.mlflow_run_id}" if is_fetched else ""
        raise _refusal(
            f"{original.shown} has no copy of its code, and today's has changed:",
            [f"  {edit}" for edit in edited],
            f"Restore the files{way}.",
        )
    notes += edited  # Such as a class that is installed, of which the run has only the version.
    if not original.facts.experiment_id and experiment.facts.code:
        notes.append("your code: the run kept no hash to check it by")
    if request.saved.settings.get("name") == request.settings.name:
        raise UserError("Its parent has the same name, and would go on.\nGive another --name.")

    lines = [f"Reproducing {original.shown}. Its data is the same."]
    if original.status != "FINISHED":
        lines.append(
            f"That run is {printable(original.status)} at step "
            f"{max(original.curves.get('train/loss', {}), default=0)}. This trains to the end, and "
            "compares the steps that both have taken."
        )
    return lines


def _refusal(problem: str, details: list[str], advice: str) -> UserError:
    return UserError("\n".join([problem, *map(printable, details), advice]))


def _resume_command(request: Request, run: Path) -> str:
    """Write the command that resumes a stopped reproduction, with the code that it ran."""
    code = RunFolder(run).artifacts / recipe.FOLDER / "start" / "code"
    path = f"PYTHONDONTWRITEBYTECODE=1 PYTHONPATH={shlex.quote(str(code))} "
    return (path if request.code else "") + request.line.resuming(run)
