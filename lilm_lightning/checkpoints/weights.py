"""Starting from weights alone, and telling whether saved weights suit a model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lilm_lightning.checkpoints.checkpoint_file import check_format, read_torch_file
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.run_folder import RunFolder

# The weights mean the same whatever these are.
_NOT_ARCHITECTURE = {
    "attn_dropout_p",
    "resid_dropout_p",
    "max_seq_len",
    "use_native_gqa",
    "activation_checkpointing",
}
_FIRST_KEY = "embed_tokens.weight"


def require_same_architecture(saved: dict[str, Any], config: LilmConfig, origin: str) -> None:
    # A field that is newer than the saved config had its default then.
    there = asdict(LilmConfig()) | saved
    differences = [
        f"  model.config.{key}: {there[key]} there, {value} here"
        for key, value in asdict(config).items()
        if key not in _NOT_ARCHITECTURE and there[key] != value
    ]
    if differences:
        lines = "\n".join(differences)
        raise UserError(
            f"The architecture differs from that of {origin}:\n{lines}\n"
            "Use its values, or train a new model without it."
        )


def newest_checkpoint(path: Path) -> Path:
    """`path` itself if it is a file, or else the newest checkpoint of the run there."""
    if path.is_file():
        return path
    run = RunFolder.find(path)
    if run is None:
        raise UserError(f"There is no checkpoint or run folder at {path}. Check the path.")
    if not (saved := run.checkpoints()):
        raise UserError(f"The run {run.path} has no checkpoint yet.")
    return saved[max(saved)]


def read_weights(path: Path, model: LilmModel, tokenizer: str | None) -> dict[str, Tensor]:
    """Weights for `model` from a checkpoint, a run, a Hugging Face folder or a state_dict."""
    origin = f"model.init_from ({path})"
    if files := _safetensors_at(path):
        try:
            weights = {key: value for file in files for key, value in load_file(file).items()}
            if (config := path / "config.json").is_file():
                saved = json.loads(config.read_bytes())
                require_same_architecture(saved, model.config, origin)
                if tokenizer and not _carries_tokenizer(path, tokenizer):
                    require_same_tokenizer(saved.get("tokenizer_fingerprint"), tokenizer, origin)
        except (OSError, SafetensorError, ValueError) as error:
            raise UserError(f"Cannot read {origin}: {error}.") from error
    else:
        weights = _unwrap(read_torch_file(newest_checkpoint(path)), model, tokenizer, origin)

    # Wrappers such as DDP and torch.compile leave their names in the keys.
    weights = {str(key).replace("_orig_mod.", ""): value for key, value in weights.items()}
    prefix = next((key.removesuffix(_FIRST_KEY) for key in weights if key.endswith(_FIRST_KEY)), "")
    weights = {key.removeprefix(prefix): value for key, value in weights.items()}

    found = {key: tuple(getattr(value, "shape", ())) for key, value in weights.items()}
    wanted = {key: tuple(value.shape) for key, value in model.named_parameters()}
    if keys := [key for key in wanted | found if found.get(key) != wanted.get(key)]:
        lines = "\n".join(
            f"  {key}: {found.get(key, 'absent')} there, {wanted.get(key, 'absent')} here"
            for key in keys[:3]
        )
        raise UserError(
            f"{len(keys)} weights of {origin} do not fit the model, such as:\n{lines}\n"
            "Set model.config to the architecture that they were trained with."
        )
    return weights


def _carries_tokenizer(export: Path, fingerprint: str) -> bool:
    """An export's tokenizer.json gives the ids of the original, but is another file."""
    file = export / "tokenizer.json"
    return file.is_file() and load_pretrained(str(file)).fingerprint == fingerprint


def _unwrap(content: Any, model: LilmModel, tokenizer: str | None, origin: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{origin} holds no state_dict.")
    if "lilm" in content:
        check_format(content)
        require_same_architecture(content["hyper_parameters"]["config"], model.config, origin)
        require_same_tokenizer(content["lilm"].get("tokenizer_fingerprint"), tokenizer, origin)
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(inner := content.get(key), dict):
            return inner
    return content


def require_same_tokenizer(saved: str | None, current: str | None, origin: str) -> None:
    if saved and current and saved != current:
        raise UserError(
            f"The tokenizer differs from that of {origin}:\n"
            f"  fingerprint: {saved} there, {current} here\n"
            "Set data.tokenizer to the one that it was trained with, or to an export's folder."
        )


def own_checkpoint(path: Path) -> Path | None:
    """The checkpoint of ours that `model.init_from` names, if it names one."""
    if _safetensors_at(path):
        return None
    content = read_torch_file(file := newest_checkpoint(path))
    return file if isinstance(content, dict) and "lilm" in content else None


def _safetensors_at(path: Path) -> list[Path]:
    return [path] if path.suffix.lower() == ".safetensors" else sorted(path.glob("*.safetensors"))
