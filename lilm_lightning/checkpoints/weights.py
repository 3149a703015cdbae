"""Starting from weights alone, and telling whether saved weights suit a model."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from xxhash import xxh3_128

from lilm_lightning.checkpoints.checkpoint import RUNS, Checkpoint
from lilm_lightning.checkpoints.checkpoint_file import AtomicCheckpointIO, read_torch_file
from lilm_lightning.checkpoints.hub.model import IMPORTED_TAG, ImportedModel
from lilm_lightning.checkpoints.own_export import (
    DESCENT,
    ExportedTokenizer,
    check_export_format,
    refuse_gguf,
)
from lilm_lightning.data import History, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel

# The weights fit whatever these are.
_NOT_ARCHITECTURE = {
    "attn_dropout_p",
    "resid_dropout_p",
    "max_seq_len",
    "rope_theta",
    "use_native_gqa",
    "activation_checkpointing",
    "init",
}
_FIRST_KEY = "embed_tokens.weight"


def learnt_with(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings that a run takes over from its first weights, unless it gives others."""
    default = asdict(LilmConfig())
    kept = (default.keys() - _NOT_ARCHITECTURE | {"rope_theta", "init"}) & saved.keys()
    longest = max(default["max_seq_len"], saved.get("max_seq_len", 0))
    return {key: saved[key] for key in sorted(kept)} | {"max_seq_len": longest}


def require_same_architecture(saved: dict[str, Any], config: LilmConfig, where: str) -> None:
    # A field that is newer than the saved config had its default then.
    there = asdict(LilmConfig()) | saved
    if (there["head_width"] or there["n_embd"] / (there["n_head"] or 1)) == config.head_dim:
        there["head_width"] = config.head_width  # Stated or worked out, it is the same width.
    differences = [
        f"  model.config.{key}: {there[key]} there, {value} here"
        for key, value in asdict(config).items()
        if key not in _NOT_ARCHITECTURE and there[key] != value
    ]
    if differences:
        lines = "\n".join(differences)
        raise UserError(
            f"The architecture differs from that of {where}:\n{lines}\n"
            "Use its values, or train a new model without it."
        )


def require_same_tokenizer(saved: str | None, current: str | None, where: str) -> None:
    if saved and current and saved != current:
        raise UserError(
            f"The tokenizer differs from that of {where}:\n"
            f"  fingerprint: {saved} there, {current} here\n"
            "Leave data.tokenizer out, or set it to the one that it was trained with."
        )


@dataclass
class Weights:
    """What `model.init_from` names: a checkpoint, an export, an imported model or a state_dict."""

    #: One file or export, whatever else appears in a run's folder later.
    path: Path
    checkpoint: Checkpoint | None = None
    #: An export's config.json.
    export: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, init_from: str | Path, root: Path = RUNS) -> Self:
        path = Path(init_from).expanduser()
        if model := ImportedModel.find(init_from, root, runs_first=not _safetensors_at(path)):
            return cls.of_imported(model)
        if _safetensors_at(path):
            return cls(path, export=_export_config(path))
        refuse_gguf(path)
        if path.is_file():
            content = read_torch_file(path)
            if not (isinstance(content, dict) and "lilm" in content):
                return cls(path)
        checkpoint = Checkpoint.find(init_from, root)
        return cls(checkpoint.path, checkpoint)

    @classmethod
    def of_imported(cls, model: ImportedModel) -> Self:
        return cls(model.folder, Checkpoint.of_imported(model))

    @property
    def imported(self) -> ImportedModel | None:
        return self.checkpoint.imported if self.checkpoint else None

    @property
    def pinned(self) -> str:
        """What `find` takes to give these again."""
        return self.imported.pinned if self.imported else str(self.path)

    def __str__(self) -> str:
        return str(self.imported or self.path)

    def fingerprint(self) -> str:
        """Of the files as they are now."""
        model = self.imported
        files = model.weight_files if model else _safetensors_at(self.path) or [self.path]
        stats = [(file, file.stat()) for file in files]
        hashes = (_hash(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats)
        return xxh3_128("".join(hashes).encode()).hexdigest()

    def config(self) -> dict[str, Any]:
        """Empty for a state_dict."""
        return self.checkpoint.config if self.checkpoint else self.export

    def rows(self) -> int:
        """The size of their vocabulary, or 0 if they have none."""
        if size := self.config().get("vocab_size"):
            return int(size)
        weights = self._read(f"model.init_from ({self})").items()
        return next((len(value) for key, value in weights if str(key).endswith(_FIRST_KEY)), 0)

    def history(self) -> History | None:
        if self.imported:
            self.imported.file("history.json")  # One of our exports may have come back.
        elif self.checkpoint:
            return self.checkpoint.history
        if not (self.config() and (file := self.path / "history.json").is_file()):
            return None
        try:
            return History.from_state(json.loads(file.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is damaged ({error}). Copy or export it again.") from error

    def descent(self) -> dict[str, str]:
        """The tag for the imported model that they descend from, if they do."""
        kind = (
            self.checkpoint.tags.get(IMPORTED_TAG) if self.checkpoint else self.export.get(DESCENT)
        )
        return {IMPORTED_TAG: str(kind)} if kind else {}

    def tokenizer_setting(self) -> str | None:
        """The `data.tokenizer` that gives theirs, if they say which that is."""
        if self.checkpoint:
            setting = self.checkpoint.settings["data"].get("tokenizer")
            return setting if isinstance(setting, str) else None
        if not self._exported:
            return None
        return "bytes" if self._exported.was_bytes else str(self.path)

    def tokenizer_for(self, given: Tokenizer) -> Tokenizer | None:
        """Theirs, if they carry one and `given` is that one as a setting loads it."""
        if self.checkpoint:
            return self.checkpoint.tokenizer_for(given)
        return self._exported.in_place_of(given) if self._exported else None

    def require_same_tokenizer(self, fingerprint: str) -> None:
        saved = self.export.get("tokenizer_fingerprint")
        saved = self.checkpoint.tokenizer.fingerprint if self.checkpoint else saved
        require_same_tokenizer(saved, fingerprint, f"model.init_from ({self})")

    @cached_property
    def _exported(self) -> ExportedTokenizer | None:
        fingerprint = self.export.get("tokenizer_fingerprint")
        has_files = fingerprint and (self.path / "tokenizer.json").is_file()
        return ExportedTokenizer.read(self.path, fingerprint) if has_files else None

    def for_model(self, model: LilmModel) -> dict[str, Tensor]:
        where = f"model.init_from ({self})"
        if saved := self.config():
            require_same_architecture(saved, model.config, where)
        # Wrappers such as DDP and torch.compile leave their names in the keys.
        weights = {str(key).replace("_orig_mod.", ""): v for key, v in self._read(where).items()}
        prefix = next((k.removesuffix(_FIRST_KEY) for k in weights if k.endswith(_FIRST_KEY)), "")
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}

        found = {key: tuple(getattr(value, "shape", ())) for key, value in weights.items()}
        wanted = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        if keys := [key for key in wanted | found if found.get(key) != wanted.get(key)]:
            lines = "\n".join(
                f"  {key}: {found.get(key, 'absent')} there, {wanted.get(key, 'absent')} here"
                for key in keys[:3]
            )
            raise UserError(
                f"{len(keys)} weights of {where} do not fit the model, such as:\n{lines}\n"
                "Set model.config to the architecture that they were trained with."
            )
        return weights

    def _read(self, where: str) -> dict[str, Any]:
        if self.checkpoint:
            model, weights = self.checkpoint.imported, self.checkpoint.weights
            return model.weights() if model and not weights else weights
        if files := _safetensors_at(self.path):
            try:
                return {key: value for file in files for key, value in load_file(file).items()}
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {where}: {error}.") from error
        if not isinstance(content := read_torch_file(self.path), dict):
            raise UserError(f"{where} holds no state_dict.")
        inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
        return next((found for found in inner if isinstance(found, dict)), content)


class ReplacingWeights(AtomicCheckpointIO):
    """Has a Trainer load a checkpoint with other weights in it."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return super().load_checkpoint(path) | {"state_dict": self._weights}


def _safetensors_at(path: Path) -> list[Path]:
    is_one = path.suffix.lower() == ".safetensors" and path.is_file()
    return [path] if is_one else sorted(path.glob("*.safetensors"))


def _export_config(folder: Path) -> dict[str, Any]:
    if not (file := folder / "config.json").is_file():
        return {}
    try:
        config = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {error}.") from error
    check_export_format(config, folder)
    return config


@lru_cache(maxsize=16)
def _hash(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_128).hexdigest()
