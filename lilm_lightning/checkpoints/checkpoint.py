"""The one type for saved weights, and the one way to find them.

A `Checkpoint` stands for a run's checkpoint, a Hugging Face model, one of our exports or a bare
state_dict. Finding one reads its settings alone: the weights are read, or downloaded, on first use.
No other code indexes a checkpoint's dictionary.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from torch import Tensor
from xxhash import xxh3_128

from lilm_lightning.checkpoints import compatibility, migrate
from lilm_lightning.checkpoints.checkpoint_file import (
    WEIGHTS_ALONE,
    is_checkpoint,
    is_damaged,
    read_checkpoint,
    read_torch_file,
)
from lilm_lightning.checkpoints.finding import (
    RUNS,
    NoCheckpoint,
    branch_point,
    find_run,
    newest_checkpoint,
    saved_checkpoint,
)
from lilm_lightning.checkpoints.hub.model import ImportedModel
from lilm_lightning.checkpoints.hub.tokenizer import has_tokens_of
from lilm_lightning.checkpoints.own_export import (
    DESCENT,
    LilmWeights,
    as_original,
    exported_tokenizer_for,
    safetensors_at,
)
from lilm_lightning.checkpoints.stock.way_back import StockExport
from lilm_lightning.data import History, Tokenizer
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import DamagedFile, UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from lilm_lightning.data import LilmDataModule

__all__ = ["RUNS", "Checkpoint", "NoCheckpoint"]
_TIMING = ("before_validation", "callbacks_keep_state", "ending")


@dataclass
class Checkpoint:
    path: Path
    step: int
    #: The fields of the model's LilmConfig. A bare state_dict has none.
    config: dict[str, Any]
    #: The lengths of the last step that it took.
    seq_len: int
    batch_size: int
    tokens_seen: int = 0
    #: None if they were not counted.
    flops_seen: int | None = None
    skipped_steps: int = 0
    #: The learning rate of the last step.
    lr: float | None = None
    tokenizer_state: dict[str, Any] = field(default_factory=lambda: {"kind": "bytes"}, repr=False)
    state_dict: dict[str, Tensor] = field(default_factory=dict, repr=False)
    history_state: dict[str, Any] | None = field(default=None, repr=False)
    #: Whether it was saved ahead of its step's validation, and whether the run was to end there.
    timing: dict[str, Any] = field(default_factory=dict, repr=False)
    #: The record of its run. A plain Trainer saves none, and `settings` then has only the above.
    run_id: str | None = None
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    #: The stored form of `facts`.
    tags: dict[str, str] = field(default_factory=dict, repr=False)
    #: Hashes of what decided the steps so far: the settings, and the settings with the rates.
    step_hashes: list[str] = field(default_factory=list, repr=False)
    #: The files that it stands for, unless a run saved it. Its step is then 0.
    source: ImportedModel | LilmWeights | None = None

    # Finding and reading.

    @classmethod
    def find(
        cls,
        given: str | Path,
        root: Path = RUNS,
        name: str | None = None,
        fetches: bool = False,
        newest_anywhere: bool = False,
        *,
        for_init: bool = False,
    ) -> Self:
        """Find what the user means by --ckpt_path or model.init_from, in any command.

        Args:
            given: A file, a run's folder or name, an MLflow run id, `last`, an export, or a
                Hugging Face model's name or folder.
            root: The folder of the runs.
            name: With `last`, the name whose newest run is meant. Without, it is the newest of all.
            fetches: Whether `last` asks MLflow for a run that is not here.
            newest_anywhere: Whether to ask MLflow if the run has gone on, on another machine.
            for_init: Whether weights alone will do, so that it may be a bare state_dict.
        """
        given, path = str(given), Path(given).expanduser()
        # If a run and a folder have one name, `mine` is the run and `./mine` is the folder.
        is_run_name = path.name == given and (given == "last" or RunFolder.find(root / given))
        is_weights = safetensors_at(path) and (
            for_init or not (is_run_name or RunFolder.find(path))
        )
        if is_weights or not is_run_name:
            if export := StockExport.open(path):
                return cls._of_weights(export)
            if model := ImportedModel.open(given, root):
                return cls._of_imported(model)
        if is_weights and not (for_init or LilmWeights(path).has_exported_tokenizer):
            raise UserError(f"{path} holds weights, but no run.\n{WEIGHTS_ALONE}")
        if is_weights:
            return cls._of_weights(LilmWeights(path))
        if not path.is_file():
            run = find_run(given, root, name, fetches, newest_anywhere)
            return cls.read(newest_checkpoint(run, asks_mlflow=newest_anywhere))
        if for_init and not is_checkpoint(read_torch_file(path)):
            return cls._of_weights(LilmWeights(path))
        return cls.read(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(read_checkpoint(path), path)

    @classmethod
    def of(cls, content: Mapping[str, Any], path: Path = Path("the checkpoint")) -> Self:
        """Make one from the content of a checkpoint file of any format."""
        try:
            content = migrate.upgrade_checkpoint(content, path)
            own, experiment = content["lilm"], content.get("experiment", {})
            config = content["hyper_parameters"]["config"]
            lengths = {key: own[key] for key in ("seq_len", "batch_size")}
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
                state_dict=content["state_dict"],
                history_state=own.get("history"),
                timing={key: own.get(key) for key in _TIMING},
                run_id=experiment.get("run"),
                settings=experiment.get("settings", {"model": {"config": config}, "data": lengths}),
                tags=experiment.get("tags", {}),
                step_hashes=experiment.get("course", []),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedFile(f"{path} is damaged: it lacks {error}.") from error

    @classmethod
    def _of_imported(cls, model: ImportedModel) -> Self:
        config = asdict(model.config)
        return cls(
            model.path,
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
            tags=RunFacts(imported_model_type=model.config_json["model_type"]).to_tags(),
            source=model,
        )

    @classmethod
    def _of_weights(cls, weights: LilmWeights) -> Self:
        return cls(
            weights.path,
            0,
            weights.config,
            seq_len=weights.config_json.get("max_position_embeddings", 0),
            batch_size=0,
            settings=weights.settings,
            tags=RunFacts(imported_model_type=weights.config_json.get(DESCENT)).to_tags(),
            source=weights,
        )

    @staticmethod
    def complete(
        content: dict[str, Any], config: dict[str, Any], data: "LilmDataModule", **counts: Any
    ) -> None:
        """Add our entries to what Lightning saves. `counts` are fields of this class."""
        step = content["global_step"]
        stage = data.timeline.after(step - 1)
        content.pop("loops", None)
        content["hyper_parameters"] = {"config": config}
        content["lilm"] = {
            "format": migrate.CHECKPOINT_FORMAT,
            "tokenizer": data.tokenizers.at(step).state(),
            "seq_len": stage.seq_len,
            "batch_size": stage.batch_size,
            "history": data.history_at(step).state() if data.has_split("train") else None,
            **counts,
        }

    # What it is.

    def __str__(self) -> str:
        return str(self.source or self.path)

    @property
    def kind(self) -> Literal["run", "imported", "export", "state_dict"]:
        """Where it is from. A stock export that the importer takes is `imported`."""
        if self.source is None:
            return "run"
        if isinstance(self.source, ImportedModel):
            return "imported"
        return "export" if self.config else "state_dict"

    @property
    def pinned(self) -> str:
        """A name by which `find` gives these same files, whatever is saved or published later."""
        return self.source.pinned if self.source else str(self.path)

    @cached_property
    def facts(self) -> RunFacts:
        return RunFacts.from_tags(self.tags)

    @property
    def imported_type(self) -> str | None:
        """The `model_type` of the Hugging Face model that the weights are, or descend from."""
        return self.facts.imported_model_type

    # The weights.

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The weights under their saved keys. Those of a run are mapped from the file."""
        return self.source.weights() if self.source else self.state_dict

    def weights_for(self, model: LilmModel) -> dict[str, Tensor]:
        """Give the weights under the model's keys, and refuse them if they do not fit it."""
        self.require_same_architecture(model.config)
        return compatibility.checked_weights(self.weights, model, str(self))

    def require_same_architecture(self, config: LilmConfig) -> None:
        if self.config:
            compatibility.require_same_architecture(self.config, config, str(self))

    @property
    def vocab_size(self) -> int:
        """The number of rows of the embedding, or 0 if there is none."""
        if size := self.config.get("vocab_size"):
            return int(size)
        tables = (
            w for key, w in self.weights.items() if str(key).endswith(compatibility.EMBEDDING)
        )
        return len(next(tables, ()))

    def fingerprint(self) -> str:
        """Hash the files of the weights as they are now."""
        hashes = ""
        for file in self.source.weight_files if self.source else [self.path]:
            stat = file.stat()
            hashes += _hash_file(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return xxh3_128(hashes.encode()).hexdigest()

    # The tokenizer.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Its tokenizer, which a bare state_dict lacks. See also `tokenizer_for`."""
        if isinstance(self.source, LilmWeights):
            if self.source.has_exported_tokenizer:
                return self.source.tokenizer
            raise UserError(f"{self} holds weights, but no run.\n{WEIGHTS_ALONE}")
        return Tokenizer.from_state(self.tokenizer_state)

    @property
    def tokenizer_setting(self) -> str | None:
        """The `data.tokenizer` that gives its tokenizer, if it says which that is."""
        if not isinstance(self.source, LilmWeights):
            setting = self.settings["data"].get("tokenizer")
            return setting if isinstance(setting, str) else None
        if not self.source.has_exported_tokenizer:
            return None
        return "bytes" if as_original(self.source, ByteTokenizer()) else str(self.path)

    def tokenizer_for(self, given: Tokenizer) -> Tokenizer | None:
        """Give its own tokenizer, if it has one and `given` is that one as a setting loads it."""
        if self.source and self.source.has_exported_tokenizer:
            return exported_tokenizer_for(self.source, given)
        if isinstance(self.source, LilmWeights):
            return None
        saved = self.tokenizer
        # An imported model's files alone do not say how its texts start and stop.
        starts_alike = self.imported_type or saved.eot_id == given.eot_id
        if not (starts_alike and has_tokens_of(saved, given)):
            return None
        if given.own_template and not saved.own_template:
            saved = saved.with_chat(saved.chat)
            saved.own_template = given.own_template
        return saved

    def require_same_tokenizer(self, fingerprint: str) -> None:
        if isinstance(self.source, LilmWeights):
            saved = self.source.config_json.get("tokenizer_fingerprint")
        else:
            saved = self.tokenizer.fingerprint
        if saved and saved != fingerprint:
            setting = self.tokenizer_setting or "the one that it was trained with"
            raise UserError(
                f"The tokenizer differs from that of {self}.\n"
                f"Set data.tokenizer to {setting}, and restore any file of it that has changed."
            )

    # What it has read.

    @cached_property
    def history(self) -> History | None:
        """What it has read and held out, if it recorded that."""
        if self.source:
            return self.source.history()
        return History.from_state(self.history_state) if self.history_state else None

    def history_to_resume(self, data: "LilmDataModule", *, scores_only: bool = False) -> History:
        """Give the history for `data` to go on from. `scores_only` needs no training text."""
        if self.history:
            return self.history
        return History(self.step) if scores_only else migrate.history_of_format_1(self, data)

    def history_for_new_run(self, data: "LilmDataModule", *, scores_only: bool = False) -> History:
        """Give the history for a run from these weights, which counts steps anew but reads on."""
        history = History()
        if self.source and not (self.history or scores_only):
            migrate.warn_of_unknown_history(self, data)
            return history.for_new_run()
        try:
            history = self.history_to_resume(data, scores_only=scores_only)
        except CorpusChanged as error:
            if data.holds_out:
                raise UserError(
                    f"The corpus has changed since {self} was saved, so no hold-out is "
                    "sure to be new to it.\nGive data.val, or restore the files."
                ) from error
        return history.for_new_run()

    def history_for_export(self) -> bytes | None:
        """Give history.json: hashes and counts, without the held-out text and without any path."""
        history = self.history or migrate.local_history_of_format_1(self)
        return json.dumps(history.without_text().state()).encode() if history else None

    # Its run.

    @cached_property
    def run(self) -> RunFolder | None:
        """The run in whose folder it lies."""
        run, as_typed = RunFolder.owning(self.path), self.path.parent.parent
        return RunFolder(as_typed) if run and as_typed.resolve() == run.path else run

    def earlier(self, *, fetches: bool = True) -> Iterator["Checkpoint"]:
        """Give the sound checkpoints before it, in its run and its ancestors, newest first."""
        run, last = self.run, self.step - 1
        while run:
            for step in reversed(run.saved_steps() if fetches else list(run.checkpoints())):
                if step <= last:
                    with suppress(DamagedFile):
                        yield Checkpoint.read(saved_checkpoint(run, step))
            run, start = branch_point(run, fetches=fetches) or (None, 0)
            last = min(last, start)

    def owes_validation(self, run: RunFolder | None) -> bool:
        """Whether going on starts with its step's validation. `run` is None for a branch."""
        is_unscored = run is not None and self.step not in run.metrics.curve("val/loss")
        # With callbacks that keep state, a finished validation is followed by a second save.
        is_open = self.timing["callbacks_keep_state"] or is_unscored
        return bool(self.timing["before_validation"] and is_open)

    def is_newest(self) -> bool:
        """Whether its run has no later sound checkpoint, and so can go on from this one."""
        saved = self.run.checkpoints() if self.run else {}
        is_saved = self.step in saved and saved[self.step].samefile(self.path)
        return is_saved and all(is_damaged(p) for step, p in saved.items() if step > self.step)


@lru_cache(maxsize=16)  # A study asks once for each of its runs.
def _hash_file(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_128).hexdigest()
