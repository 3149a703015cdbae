"""What --ckpt_path leads to, and what that means for a command's settings."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lilm_lightning.checkpoints.checkpoint import (
    MLFLOW_RUN_ID,
    Checkpoint,
    NoCheckpoint,
    parent_checkpoint,
)
from lilm_lightning.checkpoints.imported import ImportedModel
from lilm_lightning.config import inheritance
from lilm_lightning.config.command_line import CommandLine
from lilm_lightning.config.merging import given_keys
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder

_RETENTION_KEYS = ("keep_checkpoints", "keep_every", "upload_checkpoints")


@dataclass
class Resumption:
    """Empty until `find` finds a run or a checkpoint."""

    command_line: CommandLine
    checkpoint: Checkpoint | None = None
    run: RunFolder | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    #: Whether it is one file, where a run would leave the choice to us.
    is_one_checkpoint: bool = False
    #: Whether the run ended before its first save, and so starts again from where it began.
    restarts: bool = False
    notes: list[str] = field(default_factory=list)
    #: A Hugging Face model has no run to go on with, so it counts as `model.init_from`.
    imported: ImportedModel | None = None

    def find(self, command: str, config: Namespace, root: Path, name: str | None) -> None:
        if not config.ckpt_path:
            return
        if imported := ImportedModel.find(config.ckpt_path, root):
            if command == "inspect":
                raise UserError(f"{imported} was not trained here, so it has no steps to inspect.")
            self.imported = imported
            return
        self.is_one_checkpoint = Path(config.ckpt_path).expanduser().is_file()
        fetches = config.upload_checkpoints or not self.command_line.files
        was_here = bool(name and RunFolder.find(root / name))
        try:
            found = Checkpoint.find(config.ckpt_path, root, name, fetches, command == "fit")
        except NoCheckpoint as missing:
            starts_anew = command not in ("validate", "test", "inspect") and name
            if command in ("validate", "test") or not (missing.run or starts_anew):
                raise
            if run := missing.run:
                self.run, self.settings, self.tags = run, run.settings(), run.info().tags
                self.restarts = self.is_one_checkpoint = True
                if parent := self.settings.pop("ckpt_path", None):
                    self.checkpoint = Checkpoint.read(parent_checkpoint(run) or Path(parent))
        else:
            self.checkpoint, self.run = found, found.run
            self.settings, self.tags = found.settings, found.tags
            is_id = MLFLOW_RUN_ID.fullmatch(config.ckpt_path)
            if found.run and (is_id or (config.ckpt_path == "last" and name and not was_here)):
                inheritance.note_fetched(found.run)

    def inherited(self, command: str, root: Path) -> list[dict[str, Any]]:
        """The layers that go under the user's."""
        if command in ("validate", "test") and self.checkpoint:
            return [inheritance.to_score(self.settings, self.checkpoint.config)]
        if command == "inspect" and self.settings:
            return [inheritance.to_inspect(self.settings)]
        # A complete experiment stands for itself, so that a deleted line means the default.
        keys = "\n".join(self._in_files())
        needed = (r"(model\.config\.|size$)", r"data\.", r"(stages\.[^.]+\.)?data\.train\b")
        if not self.settings or all(re.search(f"^{key}", keys, re.MULTILINE) for key in needed):
            return []
        is_own = inheritance.is_own(self.run, self.settings, self.tags, root)
        layer, self.notes = inheritance.to_train(self.settings, self._given(), is_own=is_own)
        if self.run and "study" in self.run.info().tags:  # Only the study writes in its folder.
            layer["trainer"].pop("default_root_dir", None)
        return [layer]

    def adjust(self, command: str, config: Namespace) -> None:
        """Change the parsed settings that depend on how the run has gone so far."""
        if self.restarts and "data.skip_batches" not in self._given():
            config.data.skip_batches = self.settings["data"].get("skip_batches", 0)
        if skip := config.data.skip_batches:
            if not self.checkpoint:
                raise UserError("data.skip_batches needs a checkpoint.\nGive --ckpt_path.")
            # They are passed over once, though the flag or the YAML stays for later resumes.
            is_done = self.tags.get("data.skipped_batches") == str(skip)
            is_asked = self.restarts or "data.skip_batches" in self._given()
            if not is_asked or (is_done and not self.is_one_checkpoint):
                config.data.skip_batches = 0
            else:
                self.tags = self.tags | {"data.skipped_batches": str(skip)}
        if command == "fit" and self.run:
            self._keep_retention(self.run, config)

    def skips(self) -> dict[int, int]:
        """By the steps before them, the batches that the run and its ancestors passed over."""
        return dict(json.loads(self.tags.get("data.skips", "[]")))

    def _keep_retention(self, run: RunFolder, config: Namespace) -> None:
        """What an earlier flag asked to keep stays kept, until a flag or an edit says otherwise."""
        record = json.loads(run.info().tags.get("retention", "{}"))
        for key in _RETENTION_KEYS:
            before, said = record.get(key, (self.settings.get(key), None))
            is_edited = False
            given = [entry for entry in self._by_file(key).items() if entry[1] is not None]
            if given and said is not None:
                file, value = given[-1]
                # A file that is new to the run may be a copy of an old one, or its config.yaml.
                known = [said[file]] if file in said else [*said.values(), run.settings().get(key)]
                is_edited = value not in known
            if not before or is_edited or key in self.command_line.flags():
                continue
            if config[key] != before if key == "keep_every" else config[key] < before:
                config[key] = before
                self.notes.append(f"{key} stays {before}, as the run had it. --{key} changes it.")

    def retention_record(self, config: Namespace) -> str:
        """Each setting, and what each file last said of it."""
        earlier = json.loads(self.run.info().tags.get("retention", "{}")) if self.run else {}
        said = {
            key: earlier.get(key, (None, {}))[1] | self._by_file(key) for key in _RETENTION_KEYS
        }
        return json.dumps({key: [config[key], said[key]] for key in _RETENTION_KEYS})

    def start_tags(self) -> dict[str, str]:
        return {key: value for key, value in self.tags.items() if key.startswith("init_from.")}

    def _in_files(self) -> dict[str, Any]:
        return given_keys(self.command_line.layers()[: len(self.command_line.files)])

    def _by_file(self, key: str) -> dict[str, Any]:
        """By a short hash of each file's path, since a tag has little room."""
        files = zip(self.command_line.files, self.command_line.layers(), strict=False)
        return {digest(str(Path(file).resolve()))[:8]: layer.get(key) for file, layer in files}

    def _given(self) -> dict[str, Any]:
        return self._in_files() | self.command_line.flags()
