from functools import partial
from pathlib import Path
from typing import Literal

from lilm_lightning.cli.generate import load_and_announce
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.errors import UserError


def command(
    *,
    ckpt_path: str,
    out: Path,
    format: Literal["lilm", "transformers", "gguf"] | None = None,
    dtype: Literal["f32", "bf16", "q8_0", "q4_0"] = "f32",
    held_out: str | None = None,
    skip_check: bool = False,
    average: int = 1,
    mlflow: bool = False,
    register: str | None = None,
    name: str | None = None,
    mixer: list[str] | None = None,
) -> None:
    """Write a trained model for transformers, llama.cpp or Ollama.

    Args:
        out: A new or empty folder, or a file that ends in .gguf.
        format: A Hugging Face folder that carries its own code (lilm) or needs none
            (transformers), or a GGUF file. By default lilm, unless --out ends in .gguf.
        dtype: The type of the weights. q8_0 and q4_0 are for gguf only.
        held_out: Text or conversations on which to measure what q8_0 or q4_0 costs, as data.test
            takes them. By default, the run's validation text.
        skip_check: Do not run the export in its runtime to compare it with the model.
        mlflow: Also log it as an MLflow model of its run.
        register: Log it, and register it as a version of the model of this name.
    """
    with heavy_imports():
        from lilm_lightning.release.export.stock.gguf_file import QUANTISED
        from lilm_lightning.release.export.to_folder import TRANSFORMERS, export
        from lilm_lightning.release.export.to_gguf import export_gguf, names_a_gguf

    format = format or ("gguf" if names_a_gguf(out) else "lilm")
    if dtype in QUANTISED and format != "gguf":
        raise UserError(f"--dtype {dtype} needs --format gguf. A folder takes f32 or bf16.")
    if held_out and dtype not in QUANTISED:
        raise UserError("--held_out measures what --dtype q8_0 or q4_0 costs. Give one of those.")
    if (mlflow or register) and format != "lilm":
        raise UserError("MLflow serves --format lilm only. Export again for it, to another folder.")

    trained = load_and_announce(ckpt_path, name, "cpu", average, mixer)
    if dtype == "q8_0" or dtype == "q4_0":
        with heavy_imports():
            from lilm_lightning.training.held_out import quantisation_cost

        measure = partial(quantisation_cost, trained, held_out)
        lines = export_gguf(trained, out, dtype, check=not skip_check, measure=measure)
    elif format == "gguf":
        lines = export_gguf(trained, out, dtype, check=not skip_check)
    else:
        lines = export(trained, out, dtype, stock=format == "transformers", check=not skip_check)
    print(f"Exported {trained.average} to {out}", *lines, sep="\n", flush=True)
    if mlflow or register:
        from lilm_lightning.runs.mlflow.logged_model import log_export

        step, suffix = trained.checkpoint.step, trained.average.suffix
        uri = log_export(out, trained.run(), step, TRANSFORMERS, register, suffix)
        print(f"MLflow model: {uri}")
