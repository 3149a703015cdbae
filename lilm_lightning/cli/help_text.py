"""The help of fit, validate and test, written from each key's declaration."""

import inspect
import json
import shutil
import textwrap
from argparse import ArgumentError
from collections.abc import Sequence
from typing import Any

import docstring_parser
import yaml

from lilm_lightning.config import roles
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.layers import CLASS_KEYS, class_path_of
from lilm_lightning.config.parser import argument_parser, blame, parse
from lilm_lightning.errors import UserError
from lilm_lightning.model import import_class
from lilm_lightning.training.trainer_checks import ACCELERATORS, REPLACED, STRATEGIES

# Lightning's keys that an experiment commonly sets, with what they mean here.
_TRAINER_KEYS = {
    "max_steps": "The run's length in optimizer steps.",
    "max_epochs": "The run's length in passes over the training text.",
    "max_time": "Stop after this long, as DD:HH:MM:SS.",
    "accelerator": f"One of {', '.join(ACCELERATORS)}.",
    "devices": "How many on each machine, or a list of their numbers.",
    "num_nodes": "How many machines.",
    "strategy": f"One of {', '.join(STRATEGIES)}.",
    "precision": "By default bf16-mixed if it can be, or else 32-true.",
    "gradient_clip_val": "The gradient norm's limit, or 0 for none.",
    "log_every_n_steps": "Optimizer steps between logged points.",
    "default_root_dir": "Where run folders go.",
    "logger": "false turns MLflow off. A class path adds a logger.",
    "callbacks": "Class paths, of Lightning's callbacks or your own.",
}
_TEXTS = {
    **{f"trainer.{key}": text for key, text in _TRAINER_KEYS.items()},
    "trainer.fast_dev_run": "Train this many steps, validate as many batches, and leave no run.",
    "trainer.enable_checkpointing": "false saves no checkpoints.",
    "trainer.enable_progress_bar": "false shows no progress.",
    "trainer.gradient_clip_algorithm": "`value` clips each element, and not the norm.",
    "model.config.feed_forward": "Each layer's network, or a class path.",
    "model.config.vocab_size": "Embedding rows. By default, the tokenizer's.",
}
_OTHER_FLAGS = {
    "-c, --config FILE": "A YAML file of settings. It may be repeated.",
    "--print_config": "Print every setting as it would be used.",
    "--mixer CLASS": "Let a foreign checkpoint import this class (any kind).",
    "--model.optimizer.help CLASS": "A class's arguments, as for any such key.",
    "--trainer.help": "The other trainer keys, which are Lightning's own.",
}


def shows_help(command: str, description: str | None, words: Sequence[str]) -> bool:
    """Print the help if the words ask for it, and say whether they did."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag in ("-h", "--help", "--trainer.help"):
            print(_help(command, str(description), of_lightning=flag == "--trainer.help"))
            return True
        if flag.endswith(".help") and (key := flag[2:].removesuffix(".help")) in roles.FIELDS:
            _print_class_help(key, value or ("" if following.startswith("-") else following))
            return True
    return False


def _print_class_help(key: str, name: str) -> None:
    if key in CLASS_KEYS:
        name = class_path_of(key, name or roles.default(key))
    if "." in name:
        with blame(key):
            import_class(name)
    try:
        argument_parser().parse_args([f"--{key}.help", name] if name else [f"--{key}.help"])
    except ArgumentError as error:
        raise UserError(str(error)) from error


def _help(command: str, description: str, *, of_lightning: bool) -> str:
    width = max(shutil.get_terminal_size((120, 50)).columns, 80)
    introduction = (
        f"{' '.join(description.split())} Each key can stand in a YAML file or be a flag. Later "
        "files win over earlier ones, and flags over files. Keys are shown with their defaults."
    )
    sections: dict[str, list[str]] = {}
    defaults, texts = flatten(parse([]).as_dict()), _docstring_texts() | _TEXTS
    del defaults["name"]  # It follows the first file.
    for key in _keys(command, of_lightning=of_lightning):
        section = key.partition(".")[0] if "." in key else ""
        default, text = defaults.get(key, roles.default(key)), texts.get(key, "")
        if of_lightning or (key.startswith("model.config") and key not in _TEXTS):
            text = _first_sentence(text)
        if key in CLASS_KEYS:
            default, text = default.rpartition(".")[2], f"{text} {_arguments(key, defaults)}"
        is_checkpoints = command != "fit" and section == "data"
        is_unset = default in (None, "", [], {}) or is_checkpoints
        flag = f"--{key}" if is_unset else f"--{key}={_shown(default)}"
        sections.setdefault(section, []).append(_entry(flag, text, width))
    paragraphs = [
        f"usage: lightning {command} [--config FILE ...] [--KEY VALUE ...]",
        textwrap.fill(introduction, width),
        *map("\n".join, sections.values()),
        "\n".join(_entry(flag, text, width) for flag, text in _OTHER_FLAGS.items()),
    ]
    return "\n\n".join(paragraphs)


def _keys(command: str, *, of_lightning: bool) -> list[str]:
    trainer = {key: key.removeprefix("trainer.") for key in roles.FIELDS if key[:8] == "trainer."}
    lightnings = [key for key, name in trainer.items() if name not in _TRAINER_KEYS]
    if of_lightning:
        return [key for key in lightnings if trainer[key] not in REPLACED]
    if command == "fit":
        return [key for key in roles.FIELDS if key not in (*lightnings, "average")]
    return list(roles.keys_with("scoring", command))


def _docstring_texts() -> dict[str, str]:
    return {
        prefix + entry.arg_name: entry.description or ""
        for prefix, declarer in roles.SECTIONS.items()
        for documented in (declarer, declarer.__init__)  # type: ignore[misc]
        for entry in docstring_parser.parse(inspect.getdoc(documented) or "").params
    }


def _arguments(key: str, defaults: dict[str, Any]) -> str:
    """List the arguments of a key's default class, as in `.lr=0.001`."""
    return ", ".join(
        f"{name.removeprefix(key)}={_shown(value)}"
        for name, value in defaults.items()
        if name.startswith(f"{key}.")
    )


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
