import sys
from pathlib import Path
from typing import TYPE_CHECKING

from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable

if TYPE_CHECKING:
    from lilm_lightning.release import Sampling, TrainedModel


def command(
    *,
    ckpt_path: str,
    prompt: str = "",
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    average: int = 1,
    name: str | None = None,
    device: str | None = None,
    mixer: list[str] | None = None,
) -> None:
    """Continue a prompt. Only the continuation goes to standard output.

    Args:
        prompt: The text to continue. Without one, the model starts a new document.
        max_new_tokens: By default 256, or as many as max_seq_len leaves room for.
    """
    with heavy_imports():
        from lilm_lightning.release import stream

    sampling = checked_sampling(temperature, top_k, top_p, seed)
    trained = load_and_announce(ckpt_path, name, device, average, mixer)
    for text in stream(trained, prompt, max_new_tokens, sampling):
        show(text)
    show("\n" * sys.stdout.isatty())


def checked_sampling(temperature: float, top_k: int, top_p: float, seed: int | None) -> "Sampling":
    from lilm_lightning.release import Sampling

    try:
        return Sampling(temperature, top_k, top_p, seed)
    except ValueError as error:
        raise UserError(f"--{error}") from None


def read_tools(path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"--tools must be a JSON file that lists tools: {error}") from None


def show(text: str) -> None:
    # A terminal would obey the escape sequences that a model can write.
    shown = printable(text, keep_newlines=True) if sys.stdout.isatty() else text
    sys.stdout.buffer.write(shown.encode())
    sys.stdout.buffer.flush()


def load_and_announce(
    ckpt_path: str, name: str | None, device: str | None, average: int, mixer: list[str] | None
) -> "TrainedModel":
    """Load the model, and say which checkpoints it took where the flags leave that open."""
    from lilm_lightning.release import TrainedModel

    trained = TrainedModel.load(ckpt_path, name, device, average, mixer or ())
    if ckpt_path == "last":
        print(printable(f"Using {trained.checkpoint.path}"), file=sys.stderr)
    if average > 1:
        print(f"Using {trained.average}", file=sys.stderr)
    return trained
