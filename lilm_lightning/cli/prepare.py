import argparse
import os
import re

from lilm_lightning.config.lightning_cli import Experiment


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError("give INDEX/COUNT, counting from 0, such as 0/4")
    return int(found[1]), int(found[2])


def _part_of_slurm_array() -> tuple[int, int] | None:
    if "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return None
    task, first, count = (int(os.environ[f"SLURM_ARRAY_TASK_{k}"]) for k in ("ID", "MIN", "COUNT"))
    stride = int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1))
    return (task - first) // stride % count, count


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lightning prepare",
        description="Tokenize an experiment's data. It takes the settings of `lightning fit`.",
        usage="%(prog)s --config FILE [--part INDEX/COUNT] [settings]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--part",
        type=_part,
        default=_part_of_slurm_array(),
        metavar="INDEX/COUNT",
        help="Do one share of the work. In a SLURM array, each task does its own by default.",
    )
    options, settings = parser.parse_known_args(arguments)
    summaries = Experiment("prepare", settings).datamodule.prepare(part=options.part)
    rows = [("split", "source", "documents", "tokens", "bytes/token")]
    for source in summaries:
        documents = "?" if source.documents is None else f"{source.documents:,}"
        ratio = f"{source.text_bytes / source.tokens:.2f}" if source.text_bytes else "?"
        rows.append((source.split, source.name, documents, f"{source.tokens:,}", ratio))
    if options.part:
        print("Part {} of {}, counting from 0:".format(*options.part))
    width = max(len(row[1]) for row in rows)
    for split, name, *numbers in rows:
        print(f"{split:<6}{name:<{width}}" + "".join(f"{number:>17}" for number in numbers))
    return 0
