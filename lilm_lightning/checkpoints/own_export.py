"""Weights without a run: one of our own exports, or a bare state_dict."""

from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint_file import read_torch_file
from lilm_lightning.checkpoints.hub.folder import ModelFolder, read_safetensors
from lilm_lightning.checkpoints.hub.tokenizer import has_tokens_of
from lilm_lightning.checkpoints.migrate import require_readable_export
from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig

#: A key of config.json. It has the model_type of the imported model that the weights descend from.
DESCENT = "imported_model_type"
#: Another key. It has those of the run's `data` settings that decide a loss.
SCORED_WITH, SCORING_KEYS = "scored_with", ("seq_len", "isolate_documents")
SAFETENSORS, GGUF, CHECKSUMS = "model.safetensors", "model.gguf", "SHA256SUMS"


class LilmWeights(ModelFolder):
    """Weights under LilmModel's keys. `path` is a folder of safetensors, or a single file."""

    @cached_property
    def config(self) -> dict[str, Any]:
        """The fields of LilmConfig that its config.json has. A bare state_dict has none."""
        require_readable_export(self.config_json, self)
        names = {field.name for field in fields(LilmConfig)}
        return {key: value for key, value in self.config_json.items() if key in names}

    @property
    def settings(self) -> dict[str, Any]:
        """What it has of a run's settings. The file may be anyone's, so only numbers are taken."""
        stated = self.config_json.get(SCORED_WITH) or {}
        data = {key: stated[key] for key in SCORING_KEYS if isinstance(stated.get(key), int)}
        path = self.path.resolve()
        name = path.parent.name if path.name == GGUF else path.name.removesuffix(".gguf")
        return {"name": name or "lilm", "model": {"config": self.config}, "data": data}

    @property
    def weight_files(self) -> list[Path]:
        return safetensors_at(self.path) or [self.path]

    def weights(self) -> dict[str, Any]:
        if files := safetensors_at(self.path):
            return read_safetensors(files)
        if not isinstance(content := read_torch_file(self.path), dict):
            raise UserError(f"{self} holds no state_dict.")
        inner = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
        return next((found for found in inner if isinstance(found, dict)), content)


def safetensors_at(path: Path) -> list[Path]:
    """Give the file itself, or the safetensors files in the folder."""
    is_one = path.suffix.lower() == ".safetensors" and path.is_file()
    return [path] if is_one else sorted(path.glob("*.safetensors"))


def exported_tokenizer_for(export: ModelFolder, given: Tokenizer) -> Tokenizer | None:
    """Give `given` with the export's template and control tokens, or None if it is another."""
    own = export.tokenizer
    if original := as_original(export, given):
        return original
    # One `bpe:SIZE` learns other merges from other text. A checkpoint overrules it too.
    control = len(own.chat.control_tokens) if own.chat else 0
    is_same_setting = given.trained and 0 <= own.vocab_size - given.vocab_size <= control
    return own if is_same_setting or has_tokens_of(own, given) else None


def as_original(export: ModelFolder, given: Tokenizer) -> Tokenizer | None:
    """Do the same if `given` has the fingerprint of the one that the model was trained with."""
    own, fingerprint = export.tokenizer, export.config_json.get("tokenizer_fingerprint")
    size = given.vocab_size if given.fingerprint == fingerprint else own.vocab_size
    new = [own.spelling(token) for token in range(given.vocab_size, size)]
    if not own.added_vocabulary.keys() >= set(new):
        return None
    if (whole := given.extended(new)).fingerprint != fingerprint:
        return None
    original = whole.with_chat(own.chat)
    original.end_tokens, original.closing_token = own.end_tokens, own.closing_token
    return original
