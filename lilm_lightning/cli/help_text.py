"""The help of fit, validate and test, written from each key's declaration."""

import inspect
import json
import re
import shutil
import textwrap
from collections.abc import Sequence

import docstring_parser

from lilm_lightning.config.layers import CLASS_KEYS, class_path_of
from lilm_lightning.config.settings import FIELDS, SECTIONS, default, keys_with
from lilm_lightning.config.trainer_settings import ACCELERATORS, REFUSED_KEYS, STRATEGIES
from lilm_lightning.model import import_class

# Lightning's keys that an experiment commonly sets, with what they mean here.
_COMMON_TRAINER_KEYS = {
    "trainer.max_steps": "The run's length in optimizer steps.",
    "trainer.max_epochs": "The run's length in passes over the training text.",
    "trainer.max_time": "Stop after this long, as DD:HH:MM:SS.",
    "trainer.accelerator": f"One of {', '.join(ACCELERATORS)}.",
    "trainer.devices": "How many on each machine, or a list of their numbers.",
    "trainer.num_nodes": "How many machines.",
    "trainer.strategy": f"One of {', '.join(STRATEGIES)}.",
    "trainer.precision": "By default bf16-mixed if it can be, or else 32-true.",
    "trainer.gradient_clip_val": "The gradient norm's limit, or 0 for none.",
    "trainer.log_every_n_steps": "Optimizer steps between logged points.",
    "trainer.default_root_dir": "Where run folders go.",
    "trainer.logger": "false turns MLflow off. A class path adds a logger.",
    "trainer.callbacks": "Class paths, of Lightning's callbacks or your own.",
}
_OTHER_FLAGS = {
    "-c, --config FILE": "A YAML file of settings. It may be repeated.",
    "--print_config": "Print every setting as it would be used.",
    "--mixer CLASS": "Let a foreign checkpoint import this class (any kind).",
    "--model.optimizer.help CLASS": "A class's arguments, as for any such key.",
    "--model.config.help": "The keys of the network's shape.",
    "--evaluate.help": "The keys that score answers and run benchmarks.",
    "--trainer.help": "The other trainer keys, which are Lightning's own.",
}
# The sections that have a help of their own, each with its page of the docs.
_PAGES = {"model.config.": "architecture", "evaluate.": "scores"}
_RULES = (
    "Each key, shown with its default, can stand in a YAML file or be a flag. A later file wins, "
    "and flags win over files."
)


def shows_help(command: str, description: str | None, words: Sequence[str]) -> bool:
    """Print the help if the words ask for it, and say whether they did."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if flag in ("-h", "--help"):
            _print_keys(command, f"{description} {_RULES}", _usual_keys(command), _texts())
            return True
        if flag == "--trainer.help":
            _print_keys(command, "docs/lightning.md explains these.", _other_trainer_keys(), {})
            return True
        if flag.endswith(".help") and (section := flag[2:].removesuffix("help")) in _PAGES:
            keys = [key for key in FIELDS if key.startswith(section)]
            _print_keys(command, f"docs/{_PAGES[section]}.md explains these.", keys, _texts())
            return True
        if flag.endswith(".help") and (key := flag[2:].removesuffix(".help")) in FIELDS:
            _print_class_help(key, value or ("" if following.startswith("-") else following))
            return True
    return False


def _usual_keys(command: str) -> list[str]:
    if command != "fit":
        return list(keys_with("scoring", command))
    elsewhere = ("average", "trainer.", *_PAGES)
    ours = [key for key in FIELDS if not key.startswith(elsewhere)]
    return [*ours, *_COMMON_TRAINER_KEYS]


def _other_trainer_keys() -> list[str]:
    left_out = {*_COMMON_TRAINER_KEYS, *(f"trainer.{key}" for key in REFUSED_KEYS)}
    return [key for key in FIELDS if key.startswith("trainer.") and key not in left_out]


def _texts() -> dict[str, str]:
    """Give each key's meaning, from the docstring of the class that declares it."""
    texts = {
        prefix + entry.arg_name: entry.description or ""
        for prefix, declarer in SECTIONS.items()
        for entry in docstring_parser.parse(inspect.getdoc(declarer) or "").params
    }
    for key in texts:
        if key.startswith("model.config."):  # They are many, so each gets one sentence.
            texts[key] = re.split(r"(?<=\.)\s", texts[key])[0]
    texts["model.config.vocab_size"] = "Embedding rows. By default, the tokenizer's."
    return texts | _COMMON_TRAINER_KEYS


def _print_keys(command: str, description: str, keys: list[str], texts: dict[str, str]) -> None:
    entries = {}
    for key in keys:
        value = None if key == "model.config.vocab_size" else default(key)
        is_checkpoints = command != "fit" and key.startswith("data.")
        if value in (None, "", [], {}) or is_checkpoints:
            entries[f"--{key}"] = texts.get(key, "")
        else:
            shown = value.rpartition(".")[2] if isinstance(value, str) else json.dumps(value)
            entries[f"--{key}={shown}"] = texts.get(key, "")
    width = max(shutil.get_terminal_size((120, 50)).columns, 80)
    indent = " " * min(width // 3, 40)
    print(f"usage: lightning {command} [--config FILE ...] [--KEY VALUE ...]\n")
    print(textwrap.fill(description, width), end="\n\n")
    for flag, text in (entries | _OTHER_FLAGS).items():
        line = f"  {flag}  ".ljust(len(indent)) + text.replace("`", "")
        print(textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False))


def _print_class_help(key: str, name: str) -> None:
    from lilm_lightning.config.parser import argument_parser, blame

    if key in CLASS_KEYS:
        name = class_path_of(key, name or default(key))
    with blame(key):
        if "." in name:
            import_class(name)
        argument_parser().parse_args([f"--{key}.help", name] if name else [f"--{key}.help"])
