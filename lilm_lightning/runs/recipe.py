"""artifacts/recipe/: what a run or a study was made from, so that its record alone can repeat it.

    start/               what the first command was given. Each later one has resume-1/ and so on.
      configs/           the config files in their order, and the flags as one more
      code/              the user's own Python files, by their modules' names
      chat_template.jinja
      requirements.txt   the libraries that were in use
      facts.json         the run's facts at that moment, and this start's hardware and versions

All of it goes to MLflow by default, so secrets are stripped here. Nothing is ever rewritten.
"""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lilm_lightning import atomic
from lilm_lightning.config.arguments import CommandLine
from lilm_lightning.errors import DamagedFile, UserError, warn_once
from lilm_lightning.runs.code_secrets import is_same_code, strip_code
from lilm_lightning.runs.provenance import library_versions
from lilm_lightning.runs.run_folder import RunFolder, redacted_yaml

FOLDER = "recipe"
FORMAT = 1
_TEMPLATE, _REQUIREMENTS, _FACTS = "chat_template.jinja", "requirements.txt", "facts.json"


@dataclass
class Recipe:
    """What one command was given, without secrets."""

    #: By file name, a layer of settings as YAML.
    configs: dict[str, bytes] = field(default_factory=dict)
    #: By a path such as `mine/layers.py`, the file's content.
    code: dict[str, bytes] = field(default_factory=dict)
    #: The files of `code` in which stars stand for a string.
    starred: list[str] = field(default_factory=list)
    chat_template: bytes | None = None
    #: By library, its version.
    versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        layers: Iterable[tuple[str, dict[str, Any]]],
        code: dict[str, bytes],
        chat_template: str | None = None,
    ) -> "Recipe":
        """Make one from layers of settings, each with its file's name, and from users' files."""
        configs = {}
        for number, (name, layer) in enumerate(layers, 1):
            # From the values, as a comment may hold a secret in any form.
            configs[config_name(number, name)] = redacted_yaml(layer).encode()
        stripped = {name: strip_code(content) for name, content in code.items()}
        starred = [name for name in code if not is_same_code(code[name], stripped[name])]
        template = chat_template.encode() if chat_template else None
        return cls(configs, stripped, starred, template, library_versions())

    def files(self) -> dict[str, bytes]:
        files = {f"configs/{name}": content for name, content in self.configs.items()}
        files |= {f"code/{name}": content for name, content in self.code.items()}
        pins = "".join(f"{name}=={version}\n" for name, version in self.versions.items())
        files[_REQUIREMENTS] = pins.encode()
        return files | ({_TEMPLATE: self.chat_template} if self.chat_template else {})


@dataclass
class KeptStart:
    """One of a run's folders under recipe/."""

    #: 0 for the first start, or else the resume's number.
    number: int
    recipe: Recipe
    #: As in run.json, once this start had opened the run.
    tags: dict[str, str]
    #: The tags of its hardware and software.
    context: dict[str, str]


def named_layers(line: CommandLine) -> list[tuple[str, dict[str, Any]]]:
    """Give a command's layers with their files' names. Whole settings are in config.yaml."""
    # Any layer without a file comes first.
    files = list(zip(line.files[::-1], line.file_layers[::-1], strict=False))[::-1]
    flags = [("flags", layer) for layer in line.flag_layers if layer]
    return [*((file.name, layer) for file, layer in files), *flags]


def config_name(number: int, file_name: str) -> str:
    """Name a kept config file. Two may have one name, and MLflow takes only plain ones."""
    stem = re.sub(r"[^\w-]+", "_", Path(file_name).stem, flags=re.ASCII)[:80]
    return f"{number}-{stem}.yaml"


def keep(run: RunFolder, recipe: Recipe, number: int, context: dict[str, str]) -> None:
    """Write the recipe of a run's first start, which is number 0, or of a resume."""
    folder = run.artifacts / FOLDER / (f"resume-{number}" if number else "start")
    for name, content in recipe.files().items():
        with atomic.replacing(folder / name) as file:
            file.write(content)
    info = run.info()
    facts = {"format": FORMAT, "id": info.id, "tags": info.tags, "context": context}
    # Last, and with the list of files, so that half a recipe is never taken for a whole one.
    facts |= {"files": list(recipe.files()), "starred": recipe.starred}
    atomic.write_text(folder / _FACTS, json.dumps(facts, indent=2) + "\n")
    for name in recipe.starred:
        warn_once(
            f"{name} seems to hold a secret, so the run's copy of it has stars there. "
            "Read secrets from the environment."
        )


def keep_if_changed(run: RunFolder, recipe: Recipe, context: dict[str, str]) -> None:
    """Keep the recipe of a study, which is started many times over with the same files."""
    starts = kept_starts(run.artifacts)
    if not starts or starts[-1].recipe.files() != recipe.files():
        keep(run, recipe, starts[-1].number + 1 if starts else 0, context)


def kept_starts(artifacts: Path) -> list[KeptStart]:
    """Read a run's recipes, oldest first. Runs of earlier releases have none."""
    starts = []
    for path in artifacts.glob(f"{FOLDER}/*/{_FACTS}"):
        if found := re.fullmatch(r"start|resume-(\d+)", path.parent.name):
            try:
                starts.append(_read(path.parent, int(found[1] or 0)))
            except (*atomic.PARSE_ERRORS, SyntaxError, OSError) as error:
                raise DamagedFile(
                    f"The run's {FOLDER}/{path.parent.name} is damaged or incomplete ({error}).\n"
                    "Restore it. If it is from MLflow, run `lightning sync` on the run's folder."
                ) from error
    return sorted(starts, key=lambda start: start.number)


def _read(folder: Path, number: int) -> KeptStart:
    facts = json.loads((folder / _FACTS).read_bytes())
    if facts["format"] > FORMAT:
        raise UserError("The run's recipe is from a newer lilm_lightning. Upgrade to open it.")
    recipe = Recipe(starred=list(facts["starred"]))
    for name in facts["files"]:
        # It may be anyone's, and its code is written out again under these names.
        if not re.fullmatch(r"([\w-]+/)*[\w-]+\.\w+", name):
            raise ValueError(f"it lists {name!r}")
        content, (kind, _, inside) = (folder / name).read_bytes(), name.partition("/")
        if kind == "code":
            ast.parse(content)
            recipe.code[inside] = content
        elif kind == "configs":
            recipe.configs[inside] = content
        elif name == _TEMPLATE:
            recipe.chat_template = content
        elif name == _REQUIREMENTS:
            recipe.versions = dict(line.split("==", 1) for line in content.decode().splitlines())
    return KeptStart(number, recipe, dict(facts["tags"]), dict(facts["context"]))
