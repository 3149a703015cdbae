import os
import re

from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import checked_line
from lilm_lightning.errors import UserError


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--part is {text}.\nGive INDEX/COUNT, counting from 0, such as 0/4.")
    return int(found[1]), int(found[2])


def _part_of_slurm_array() -> tuple[int, int] | None:
    if "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return None
    task, first, count = (int(os.environ[f"SLURM_ARRAY_TASK_{k}"]) for k in ("ID", "MIN", "COUNT"))
    stride = int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1))
    return (task - first) // stride % count, count


def command(*settings: str, part: str | None = None) -> None:
    """Tokenize an experiment's data. It takes the settings of `lightning fit`.

    Args:
        part: Do one share of the work, given as INDEX/COUNT, such as 0/4. In a SLURM array,
            each task does its own by default.
    """
    share = _part_of_slurm_array() if part is None else _part(part)
    with heavy_imports():
        line = checked_line(settings)
        from lilm_lightning.training.build import build_data, read_request
    data = build_data(read_request("prepare", line))
    summaries = data.prepare(part=share)
    rows = [("split", "source", "documents", "tokens", "bytes/token")]
    for source in summaries:
        documents = "?" if source.documents is None else f"{source.documents:,}"
        ratio = f"{source.text_bytes / source.tokens:.2f}" if source.text_bytes else "?"
        rows.append((source.split, source.name, documents, f"{source.tokens:,}", ratio))
    if share:
        print("Part {} of {}, counting from 0:".format(*share))
    width = max(len(row[1]) for row in rows)
    for split, name, *numbers in rows:
        print(f"{split:<6}{name:<{width}}" + "".join(f"{number:>17}" for number in numbers))
    for note in () if share else data.notes():
        print(note)
