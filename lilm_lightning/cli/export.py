import re
import sys
from importlib.util import find_spec
from pathlib import Path

from lilm_lightning.cli.generate import load_and_announce
from lilm_lightning.errors import UserError
from lilm_lightning.release.export_folder import TRANSFORMERS, export


def command(
    *,
    ckpt_path: str,
    out: Path,
    average: int = 1,
    mlflow: bool = False,
    register: str | None = None,
    name: str | None = None,
) -> None:
    """Write a trained model as a Hugging Face folder that carries its own code.

    Args:
        ckpt_path: A checkpoint, a run's folder or name, an MLflow run id, or `last`.
        out: A new or empty folder.
        average: Use the mean of this many checkpoints, up to the one named.
        mlflow: Also log it as an MLflow model of its run.
        register: Log it, and register it as a version of the model of this name.
        name: With `last`, the name whose newest run is meant. By default, any name.
    """
    if register is not None and not re.fullmatch(r"\w[\w. -]*", register):
        raise UserError("--register takes a name of letters, digits, spaces and . _ - only.")

    trained = load_and_announce(ckpt_path, name, "cpu", average)
    export(trained, out)
    print(f"Exported {trained.average} to {out}", flush=True)
    if mlflow or register:
        from lilm_lightning.runs.logged_model import log_export

        step, suffix = trained.checkpoint.step, trained.average.suffix
        uri = log_export(out, trained.run(), step, TRANSFORMERS, register, suffix)
        print(f"MLflow model: {uri}")
    if not find_spec("transformers"):
        print("Loading it needs transformers: pip install transformers", file=sys.stderr)
