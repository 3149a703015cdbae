"""Finding and checking the checkpoint that a branch or a fine-tune began with.

A record only names it. It is looked for at that path, beside the run's folder, and in MLflow.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.finding import find_run, saved_checkpoint
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.runs.original import Original
from lilm_lightning.start.repeat import has_same_weights
from lilm_lightning.start.request import Request

#: The tag in which a reproduction names its original's id.
REPRODUCES = "reproduces"


def needs_parent(original: Original) -> bool:
    """Whether it is a branch that its own settings would not reach from step 0."""
    return bool(original.facts.parent_checkpoint and original.experiment.facts.parent_experiment)


def starting_layer(original: Original, given: dict[str, Any], root: Path) -> dict[str, Any]:
    """Give the settings that start where the run did, unless `given`, the user's, say where."""
    if needs_parent(original):
        parent = str(original.facts.parent_checkpoint)
        found = given.get("ckpt_path") or _find(original, parent, root, "--ckpt_path")
        # The checkpoint knows where its own first weights came from.
        return {"ckpt_path": str(found), "model.init_from": None}
    if given.get("ckpt_path"):
        raise UserError(
            f"{original.shown} is reproduced from step 0, so it takes no --ckpt_path.\n"
            "To go on with a run that was stopped, use `lightning fit --ckpt_path`."
        )
    weights = str(original.settings["model"].get("init_from"))
    if weights.endswith(".ckpt") and not given.get("model.init_from"):
        return {"model.init_from": str(_find(original, weights, root, "--model.init_from"))}
    return {}


def _find(original: Original, recorded: str, root: Path, flag: str) -> Path:
    path = Path(recorded)
    places = [path]
    if original.folder:
        runs_folder = original.folder.path.resolve().parent.parent
        places.append(runs_folder.joinpath(*path.parts[-4:]))
    if found := next((place for place in places if place.is_file()), None):
        return found
    step = re.fullmatch(r"step-(\d+)\.ckpt", path.name)
    if step and original.mlflow_run_id:
        from lilm_lightning.runs.mlflow.download import find_relative

        if run_id := find_relative(original.mlflow_run_id, path.parent.parent.name):
            with suppress(UserError):  # It has not uploaded that checkpoint.
                parent = find_run(f"runs:/{run_id}", root, None, True, False)
                return saved_checkpoint(parent, int(step[1]))
    raise UserError(
        f"{original.shown} began with {printable(recorded)}, which is not here.\n"
        f"Give that file with {flag}. If it is lost, reproduce its run first, and give the "
        "checkpoint of the same step."
    )


def check_first_weights(original: Original, request: Request) -> list[str]:
    """Refuse other weights than the run began with. It gives a line on any stand-in for them."""
    source = request.source
    if needs_parent(original):
        assert source is not None
        flag, recorded = "--ckpt_path", Path(str(original.facts.parent_checkpoint))
        is_its_step = recorded.name == f"step-{source.step:07d}.ckpt"
        # A plain Trainer's checkpoint has neither a run nor a step in its name.
        is_same = source.run_id == original.facts.parent_run and (is_its_step or not source.run_id)
    elif init_from := original.settings["model"].get("init_from"):
        flag, recorded = "--model.init_from", Path(init_from)
        is_same = source is not None and has_same_weights(original, source.fingerprint())
        if is_same and not original.facts.init_from_fingerprint:
            return ["model.init_from: the run kept no hash to check these weights by"]
    elif source:
        raise UserError(f"{original.shown} began with new weights.\nDrop --model.init_from.")
    else:
        return []
    if is_same:
        return []
    stands_for = source and source.run and source.run.facts().labels.get(REPRODUCES)
    if source and (stands_for, source.path.name) == (recorded.parent.parent.name, recorded.name):
        return [f"first weights: {source.path}, a reproduction of the run's own"]
    raise UserError(
        f"{original.shown} began with {printable(str(recorded))}, and {source} is not that.\n"
        f"Give the file that it began with as {flag}."
    )
