"""The one Checkpoint type. No other code indexes a checkpoint's dictionary."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lilm_lightning.checkpoints.checkpoint_file import (
    FORMAT,
    DamagedCheckpoint,
    check_format,
    owes_validation,
    read_checkpoint,
)
from lilm_lightning.checkpoints.hub.model import IMPORTED_TAG, ImportedModel
from lilm_lightning.checkpoints.hub.tokenizer import has_tokens_of
from lilm_lightning.checkpoints.own_export import ExportedTokenizer, refuse_gguf
from lilm_lightning.data import History, LilmDataModule, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder

RUNS = Path("runs")
MLFLOW_RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")


class NoCheckpoint(UserError):
    """`run` is the run that has not saved one yet, if there is a run."""

    def __init__(self, message: str, run: RunFolder | None = None) -> None:
        super().__init__(message)
        self.run = run


@dataclass
class Checkpoint:
    path: Path
    step: int
    #: The fields of the model's LilmConfig, and the lengths of the last step that it took.
    config: dict[str, Any]
    seq_len: int
    batch_size: int
    tokens_seen: int = 0
    #: None in format 1, which did not count them.
    flops_seen: int | None = None
    skipped_steps: int = 0
    lr: float | None = None
    tokenizer_state: dict[str, Any] = field(default_factory=lambda: {"kind": "bytes"}, repr=False)
    #: Keyed as in LilmModule, and mapped from the file.
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False)
    history_state: dict[str, Any] | None = field(default=None, repr=False)
    #: Whether it was saved ahead of its step's validation.
    timing: dict[str, Any] = field(default_factory=dict, repr=False)
    #: The rest is empty if a plain Trainer wrote it.
    run_id: str | None = None
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    tags: dict[str, str] = field(default_factory=dict, repr=False)
    #: Hashes of what decided the steps so far: the settings, and the settings with the rates.
    course: list[str] = field(default_factory=list, repr=False)
    #: The Hugging Face model that it stands for. `path` is then a folder.
    imported: ImportedModel | None = None

    @classmethod
    def find(
        cls,
        ckpt_path: str | Path,
        root: Path = RUNS,
        name: str | None = None,
        fetches: bool = False,
        newest_anywhere: bool = False,
    ) -> Self:
        """What the user means by --ckpt_path. It is the same for every command.

        Args:
            ckpt_path: A file, a run's folder or name, an MLflow run id, `last`, or a Hugging Face
                model's name or folder.
            root: The folder of the runs.
            name: With `last`, the name whose newest run is meant. Without, it is the newest of all.
            fetches: Whether `last` asks MLflow for a run that is not here.
            newest_anywhere: Whether to ask MLflow if the run has gone on, on another machine.
        """
        if model := ImportedModel.find(ckpt_path, root):
            return replace(cls.of_imported(model), weights=model.weights())
        refuse_gguf(Path(ckpt_path).expanduser())
        if Path(ckpt_path).expanduser().is_file():
            return cls.read(Path(ckpt_path).expanduser())
        run = _find_run(str(ckpt_path), root, name, fetches)
        if newest_anywhere and run.info().uploads_checkpoints:
            from lilm_lightning.runs.lookup import catch_up

            catch_up(run)
        if not (saved := list(run.checkpoints().values())):
            raise NoCheckpoint(f"The run {run.path} has no checkpoint yet.", run)
        while len(saved) > 1 and _is_damaged(saved[-1]):
            print(f"{saved.pop()} is damaged. Going back to {saved[-1].name}.", file=sys.stderr)
        return cls.read(saved[-1])

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(read_checkpoint(path), path)

    @classmethod
    def of(cls, content: Mapping[str, Any], path: Path = Path("the checkpoint")) -> Self:
        """From what a file of any format holds."""
        try:
            check_format(dict(content))
            own, experiment = content["lilm"], content.get("experiment", {})
            config = content["hyper_parameters"]["config"]
            lengths = {key: own[key] for key in ("seq_len", "batch_size")}
            # Format 1 has the data's fingerprints in place of the tags.
            tags = {
                f"data.{split}.fingerprint": json.dumps(sources)
                for split, sources in experiment.get("fingerprints", {}).items()
            }
            return cls(
                path,
                content["global_step"],
                config,
                **lengths,
                tokens_seen=own["tokens_seen"],
                flops_seen=own.get("flops_seen"),
                skipped_steps=own["skipped_steps"],
                lr=own.get("lr"),
                tokenizer_state=own["tokenizer"],
                weights=content["state_dict"],
                history_state=own.get("history"),
                timing={key: own.get(key) for key in ("before_validation", "callbacks_keep_state")},
                run_id=experiment.get("run"),
                settings=experiment.get("settings", {"model": {"config": config}, "data": lengths}),
                tags=experiment.get("tags", tags),
                course=experiment.get("course", []),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: it lacks {error}.") from error

    @classmethod
    def of_imported(cls, model: ImportedModel) -> Self:
        """At step 0, and without the weights, which may take a download."""
        config = asdict(model.config)
        return cls(
            model.folder,
            0,
            config,
            seq_len=model.config.max_seq_len,
            batch_size=1,
            tokenizer_state=model.tokenizer.state(),
            settings={
                "name": model.short_name,
                "model": {"config": config, "init_from": model.pinned},
                "data": {"tokenizer": model.pinned},
            },
            tags={IMPORTED_TAG: model.published["model_type"]},
            imported=model,
        )

    @staticmethod
    def complete(
        content: dict[str, Any], config: dict[str, Any], data: LilmDataModule, **counts: Any
    ) -> None:
        """Add ours to what Lightning saves. `counts` are fields of this class."""
        step = content["global_step"]
        stage = data.timeline.after(step - 1)
        content.pop("loops", None)
        content["hyper_parameters"] = {"config": config}
        content["lilm"] = {
            "format": FORMAT,
            "tokenizer": data.tokenizers.at(step).state(),
            "seq_len": stage.seq_len,
            "batch_size": stage.batch_size,
            "history": data.history_at(step).state() if data.has_split("train") else None,
            **counts,
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_state(self.tokenizer_state)

    def tokenizer_for(self, given: Tokenizer) -> Tokenizer | None:
        """Its own, if `given` is that one as a setting loads it."""
        saved = self.tokenizer
        if (model := self.imported) and model.is_export:
            exported = ExportedTokenizer(saved, model.published.get("tokenizer_fingerprint"))
            return exported.in_place_of(given)
        # An imported model's files alone do not say how its texts start and stop.
        starts_alike = IMPORTED_TAG in self.tags or saved.eot_id == given.eot_id
        if not (starts_alike and has_tokens_of(saved, given)):
            return None
        if given.own_template and not saved.own_template:
            saved = saved.with_chat(saved.chat)
            saved.own_template = given.own_template
        return saved

    @cached_property
    def history(self) -> History | None:
        """None in format 1. `lineage` works that out from the data."""
        return History.from_state(self.history_state) if self.history_state else None

    @cached_property
    def run(self) -> RunFolder | None:
        """The run in whose folder it lies."""
        run, as_typed = RunFolder.owning(self.path), self.path.parent.parent
        return RunFolder(as_typed) if run and as_typed.resolve() == run.path else run

    def earlier(self) -> Iterator["Checkpoint"]:
        """The sound checkpoints before it, in its run and its ancestors, newest first."""
        run, step = self.run, self.step - 1
        while run:
            for saved, path in reversed(run.checkpoints().items()):
                with suppress(DamagedCheckpoint):
                    yield from [Checkpoint.read(path)] if saved <= step else []
            parent = parent_checkpoint(run)
            if not (parent and (start := re.fullmatch(r"step-(\d+)\.ckpt", parent.name))):
                return
            run, step = RunFolder.owning(parent), min(step, int(start[1]))

    def has_earlier_in_mlflow(self) -> bool:
        """A run that was fetched comes without its earlier checkpoints, and without its parent."""
        if not (run := self.run):
            return False
        parent = parent_checkpoint(run)
        lacks_parent = bool(parent and run.info().uploads_checkpoints and not parent.exists())
        return lacks_parent or bool(run.upload_marks().keys() - run.checkpoints().keys())

    def last_rate(self) -> float | None:
        """Format 1 has it only in the metrics."""
        rows = self.run.metrics.rows() if self.run and self.lr is None else ()
        logged = (row.metrics.get("train/lr") for row in rows if row.step == self.step)
        return next((rate for rate in logged if rate is not None), self.lr)

    def owes_validation(self) -> bool:
        return owes_validation(self.timing, self.step, self.run)

    def is_newest(self) -> bool:
        """Whether its run has no later sound checkpoint, and so can go on from this one."""
        saved = self.run.checkpoints() if self.run else {}
        is_saved = self.step in saved and saved[self.step].samefile(self.path)
        return is_saved and all(_is_damaged(p) for step, p in saved.items() if step > self.step)


def parent_checkpoint(run: RunFolder) -> Path | None:
    """Where the run that it started from is now, as the runs folder may have moved."""
    if not (recorded := run.info().tags.get("parent.checkpoint")):
        return None
    beside = run.path.resolve().parents[1].joinpath(*Path(recorded).parts[-4:])
    return (
        beside
        if not RunFolder.owning(Path(recorded)) and RunFolder.owning(beside)
        else Path(recorded)
    )


def _newest_of_name(path: Path) -> RunFolder | None:
    """A run that died before its first save gives way to one that has been trained on since."""
    run = RunFolder.find(path)
    if run is None or run.path == path or run.checkpoints():
        return run

    def last_trained(other: RunFolder) -> float:
        times = (row.time for row in other.metrics.rows() if "train/tokens" in row.metrics)
        return max([other.info().created, *times])

    return max(RunFolder.named(path.parent, path.name), key=last_trained)


def _find_run(ckpt_path: str, root: Path, name: str | None, fetches: bool) -> RunFolder:
    path = Path(ckpt_path).expanduser()
    if ckpt_path == "last":
        if run := _newest_of_name(root / name) if name else _newest_trained_run(root):
            return run
        if (
            name
            and fetches
            and (os.environ.get("MLFLOW_TRACKING_URI") or Path("mlflow.db").exists())
        ):
            from lilm_lightning.runs.lookup import fetch_newest_run

            if run := fetch_newest_run(name, root):
                return run
        raise NoCheckpoint(
            f"There is no run in {root / (name or '')}. Check --name, or train first."
        )
    if (run_id := MLFLOW_RUN_ID.fullmatch(ckpt_path)) and not path.exists():
        from lilm_lightning.runs.lookup import folder_of_mlflow_run

        return folder_of_mlflow_run(run_id[1], root)
    if "://" in ckpt_path:
        raise UserError(f"{ckpt_path} is a URL.\nDownload it, or give an MLflow run as runs:/ID.")
    for folder in (path, root / path, root / "studies" / path):
        if (folder / "study.json").is_file():
            raise UserError(
                f"{folder} is a study.\nGive one of its runs, which `compare --format json` lists."
            )
        if run := _newest_of_name(folder.parent if folder.name == "checkpoints" else folder):
            return run
    if any(path.glob("*.safetensors")):
        raise UserError(
            f"{path} is a Hugging Face folder, not a checkpoint.\nGive --ckpt_path the run that it "
            "came from, or give the folder as model.init_from."
        )
    raise UserError(
        f"There is no checkpoint or run folder at {ckpt_path}.\n"
        "Check the path. To fetch a run that uploaded its checkpoints, give `last` or runs:/ID."
    )


def _newest_trained_run(root: Path) -> RunFolder | None:
    runs = (RunFolder(path.parent) for path in root.glob("*/*/run.json"))
    trained = (run for run in runs if run.info().tags.get("command") == "fit" and run.checkpoints())
    return max(trained, key=lambda run: run.info().created, default=None)


def _is_damaged(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except DamagedCheckpoint:
        return True
    return False
