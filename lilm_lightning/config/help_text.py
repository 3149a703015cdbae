"""The help of fit, validate and test, written from the parser so that it cannot drift."""

import json
import shutil
import textwrap
from argparse import SUPPRESS, Action
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser

from lilm_lightning.config import trainer_settings
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.merging import CLASS_KEYS, merge

# Lightning's keys that an experiment commonly sets, with what they mean here.
_TRAINER_KEYS = {
    "max_steps": "The run's length in optimizer steps.",
    "max_epochs": "The run's length in passes over the training text.",
    "max_time": "Stop after this long, as DD:HH:MM:SS.",
    "accelerator": f"One of {', '.join(trainer_settings.ACCELERATORS)}.",
    "devices": "How many on each machine, or a list of their numbers.",
    "num_nodes": "How many machines.",
    "strategy": f"One of {', '.join(trainer_settings.STRATEGIES)}.",
    "precision": "By default bf16-mixed where the device has bfloat16, or else 32-true.",
    "gradient_clip_val": "The gradient norm's limit, or 0 for none.",
    "log_every_n_steps": "Optimizer steps between logged points.",
    "default_root_dir": "Where run folders go.",
    "logger": "false keeps the run out of MLflow. A class path adds a logger.",
    "callbacks": "Class paths, of Lightning's callbacks or your own.",
}
_TEXTS = {
    **{f"trainer.{key}": text for key, text in _TRAINER_KEYS.items()},
    "trainer.fast_dev_run": "Train this many steps, validate as many batches, and leave no run.",
    "trainer.enable_checkpointing": "false saves no checkpoints.",
    "trainer.enable_progress_bar": "false shows no progress.",
    "trainer.gradient_clip_algorithm": "`value` clips each element, and not the norm.",
    "seed_everything": "Fixes the initial weights, the data order and dropout.",
    "model.config.vocab_size": "Embedding rows. By default, the tokenizer's.",
}
_SCORING_KEYS = (
    *("ckpt_path", "average", "name", "tags", "model.init_from"),
    *("data.seq_len", "data.batch_size", "data.micro_batch_size"),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy", "precision")),
    *("trainer.default_root_dir", "trainer.logger"),
)
_SPLIT_KEYS = {"validate": ("data.val",), "test": ("data.test", "data.test_stride")}
_NOT_SETTINGS = ("help", "config", "print_config")


class _ParserOnly(Experiment):
    def parse_arguments(self, parser: ArgumentParser, args: Any) -> NoReturn:
        raise StopIteration(parser)


def _parser(command: str) -> ArgumentParser:
    try:
        _ParserOnly(command, [])
    except StopIteration as stop:
        parser: ArgumentParser = stop.value
    return parser


def _rows(command: str, *, of_lightning: bool) -> dict[str, tuple[Any, str]]:
    """Each key's default, as a parse of no settings gives it, and its meaning."""
    parser = _parser(command)
    parsed = parser.parse_object(merge([]))
    values = json.loads(parser.dump(parsed, format="json", skip_unset=False))
    defaults = flatten(values)
    actions: list[Action] = parser._actions
    rows = {}
    for action in actions:
        key = action.dest
        if key in _NOT_SETTINGS or key not in parsed or key in (parser.groups or ()):
            continue
        section, _, name = key.partition(".")
        if (section == "trainer" and name not in _TRAINER_KEYS) != of_lightning:
            continue
        if action.help != SUPPRESS and not (of_lightning and name in trainer_settings.REPLACED):
            rows[key] = defaults.get(key), _TEXTS.get(key) or action.help or ""
    for key in rows.keys() & CLASS_KEYS:
        arguments = {k: v for k, v in defaults.items() if k.startswith(f"{key}.")}
        listed = ", ".join(f".{k.rpartition('.')[2]}={_shown(v)}" for k, v in arguments.items())
        rows[key] = (
            str(rows[key][0]).rpartition(".")[2],
            f"{_first_sentence(rows[key][1])} {listed}",
        )
    return rows


def _shown(value: Any) -> str:
    if isinstance(value, float):  # As YAML wants it: 1e-06 would be text.
        return yaml.safe_dump(value).split()[0]
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).split(". ")[0].removesuffix(".") + "."


def _entry(flag: str, text: str, width: int) -> str:
    text = " ".join(text.replace(":func:", "").replace("`", "").split())
    column = min(width // 3, 40)
    first = f"  {flag}  ".ljust(column)
    return textwrap.fill(
        text, width, break_on_hyphens=False, initial_indent=first, subsequent_indent=" " * column
    )


def shows_help(command: str, description: str | None, words: Sequence[str]) -> bool:
    """Print the help, if the words ask for it."""
    of_lightning = "--trainer.help" in words
    if asks := of_lightning or "--help" in words or "-h" in words:
        print(_help(command, " ".join(str(description).split()), of_lightning=of_lightning))
    return asks


def _help(command: str, description: str, *, of_lightning: bool) -> str:
    width = max(shutil.get_terminal_size((120, 50)).columns, 80)
    rows = _rows(command, of_lightning=of_lightning)
    scores = command != "fit" and not of_lightning
    if scores:
        keys = (*_SCORING_KEYS, *_SPLIT_KEYS[command])
        rows = {key: row for key, row in rows.items() if key in keys}
    elif not of_lightning:
        rows.pop("average", None)
    lines = [
        f"usage: lightning {command} [--config FILE ...] [--KEY VALUE ...]\n",
        textwrap.fill(
            f"{description} Each key can stand in a YAML file or be a flag. Later files win over "
            "earlier ones, and flags over files. Keys are shown with their defaults.",
            width,
        ),
    ]
    for section in ("", "model", "data", "trainer"):
        lines.append("")
        for key, (default, text) in rows.items():
            if section == (key.partition(".")[0] if "." in key else ""):
                is_unset = default is None or default == [] or (scores and section == "data")
                flag = f"--{key}" if is_unset else f"--{key}={_shown(default)}"
                is_brief = of_lightning or (key.startswith("model.config") and key not in _TEXTS)
                lines.append(_entry(flag, _first_sentence(text) if is_brief else text, width))
    lines += [
        "",
        _entry("-c, --config FILE", "A YAML file of settings. It may be repeated.", width),
        _entry("--print_config", "Print every setting as it would be used.", width),
        _entry("--model.optimizer.help CLASS", "A class's arguments; also for schedules.", width),
        _entry("--trainer.help", "The other trainer keys, which are Lightning's own.", width),
    ]
    return "\n".join(lines).replace("\n\n\n\n", "\n\n").replace("\n\n\n", "\n\n")
