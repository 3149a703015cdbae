"""A Hugging Face model folder, with our code or for a stock class. It needs no transformers."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

import lilm_lightning.model
from lilm_lightning.checkpoints.hub.config import lilm_config
from lilm_lightning.checkpoints.migrate import EXPORT_FORMAT
from lilm_lightning.checkpoints.own_export import DESCENT, SAFETENSORS, SCORED_WITH, SCORING_KEYS
from lilm_lightning.checkpoints.stock.blueprint import Blueprint
from lilm_lightning.checkpoints.stock.transformers_form import (
    require_same_splitting,
    stock_config,
    stock_weights,
)
from lilm_lightning.checkpoints.stock.way_back import OWN_CONFIG, own_config
from lilm_lightning.data.tokens.continuation import DEFAULT_NEW_TOKENS
from lilm_lightning.data.tokens.published import ORIGINAL_TOKENIZER, original_record
from lilm_lightning.release.export.destination import staged_export
from lilm_lightning.release.export.model_card import model_card
from lilm_lightning.release.export.self_check import check_transformers
from lilm_lightning.release.export.tokenizer_files import tokenizer_files
from lilm_lightning.release.export.user_files import UserFiles, user_files
from lilm_lightning.release.trained import TrainedModel

TRANSFORMERS = "transformers>=5.27,<6"

_PACKAGE = lilm_lightning.model.__name__
_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def export(
    trained: TrainedModel,
    out: Path,
    dtype: Literal["f32", "bf16"] = "f32",
    *,
    stock: bool = False,
    check: bool = False,
) -> list[str]:
    """Write the folder, and return lines that say what was written and checked.

    Args:
        trained: The model.
        out: A folder that is new, empty, or an untouched export of the same weights.
        dtype: The type in which the weights are stored.
        stock: Write it for one of transformers' own classes, and without code.
        check: Compare it with the model, if transformers is installed, before it is put in place.
    """
    tokenizer = tokenizer_files(trained.tokenizer, trained.context_length)
    if stock:
        rows = max(trained.tokenizer.vocab_size, tokenizer.pad_id + 1)
        blueprint = Blueprint.of(trained.model, "transformers", rows)
        require_same_splitting(blueprint.architecture, trained.tokenizer)
        weights = {name: _stored(weight, dtype) for name, weight in stock_weights(blueprint)}
        lines = [blueprint.describe(sum(weight.numel() for weight in weights.values()))]
        config, code, notes = stock_config(blueprint), {}, lines.copy()
        if not _can_be_imported(config):
            config[OWN_CONFIG] = own_config(trained.model.config, rows)
        if blueprint.architecture == "granite":
            notes += _granite_notes(weights)
    else:
        weights = {f"model.{k}": _stored(w, dtype) for k, w in trained.model.state_dict().items()}
        users = user_files(trained.model.config)
        config, code, notes = _config(trained), _code(users), []
        if users.requirements:
            notes.append("Its layers need the packages in `requirements.txt`.")
        lines = [f"It has a copy of all the code in {file}" for file in users.originals]
    notes.append(f"It needs torch and `{TRANSFORMERS}`.")
    stop_ids = list(trained.tokenizer.stop_ids)
    special_ids = {
        "bos_token_id": trained.tokenizer.eot_id,
        "eos_token_id": stop_ids[0],
        "pad_token_id": tokenizer.pad_id,
    }
    config |= special_ids | export_facts(trained)
    config["dtype"] = str(_DTYPES[dtype]).removeprefix("torch.")
    generation = special_ids | _generation_config(trained, config["vocab_size"])
    if len(stop_ids) > 1:
        generation["eos_token_id"] = stop_ids
    original = original_record(trained.tokenizer, tokenizer.texts["tokenizer.json"])
    texts = {
        **code,
        **tokenizer.texts,
        ORIGINAL_TOKENIZER: _json(original),
        "README.md": model_card(trained, "transformers" if stock else "lilm", notes),
        "generation_config.json": _json(generation),
        "config.json": _json(config),
    }
    history = trained.checkpoint.history_for_export()
    with staged_export(out, SAFETENSORS) as folder:
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode())
        if history:
            (folder / "history.json").write_bytes(history)
        try:
            save_file(weights, folder / SAFETENSORS, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # safetensors leaves its file readable by the owner alone.
        shutil.copymode(folder / "config.json", folder / SAFETENSORS)
        del weights
        if check:
            lines.append(check_transformers(trained, folder, dtype, has_code=not stock))
    return lines


def export_facts(trained: TrainedModel) -> dict[str, Any]:
    """Give the keys of its config by which an export of any format comes back."""
    data = trained.checkpoint.settings.get("data", {})
    facts = {
        "max_position_embeddings": trained.context_length,
        "export_format": EXPORT_FORMAT,
        "tokenizer_fingerprint": trained.tokenizer.fingerprint,
        SCORED_WITH: {key: data[key] for key in SCORING_KEYS if key in data},
    }
    if kind := trained.checkpoint.facts.imported_model_type:
        facts[DESCENT] = kind
    return facts


def _can_be_imported(config: dict[str, Any]) -> bool:
    """Whether it comes back as anyone's model does, even after a fine-tune elsewhere."""
    try:
        lilm_config(config)
    except ValueError:
        return False
    return True


def _granite_notes(weights: dict[str, Tensor]) -> list[str]:
    notes = [
        "Each convolution is a Mamba-2 mixer whose scan the filler switches off. To fine-tune, "
        "keep weight decay off `mamba.conv1d.bias` and `mamba.norm.weight`, as Trainer does."
    ]
    ballast = max(float(w.max()) for name, w in weights.items() if name.endswith("conv1d.bias"))
    if ballast > torch.finfo(torch.float16).max:
        notes.append("Load it in float32 or bfloat16. Its constants overflow float16.")
    return notes


def _stored(weight: Tensor, dtype: str) -> Tensor:
    is_rounded = dtype != "f32" and weight.is_floating_point()
    return (weight.to(_DTYPES[dtype]) if is_rounded else weight).contiguous()


def _code(users: UserFiles) -> dict[str, str]:
    """Give the files of model/ as they are, the user's files, and the wrapper that finds them."""
    sources = sorted(Path(lilm_lightning.model.__file__).parent.glob("[!_]*.py"))
    wrapper = Path(__file__).with_name("modeling_lilm.py")
    files = {path.name: path.read_text(encoding="utf-8") for path in (*sources, wrapper)}
    files[wrapper.name] = files[wrapper.name].replace(f"from {_PACKAGE}.", "from .")
    files[wrapper.name] += users.registration
    if users.requirements:
        files["requirements.txt"] = "".join(f"{name}\n" for name in users.requirements)
    return files | users.texts


def _config(trained: TrainedModel) -> dict[str, Any]:
    return {
        "model_type": "lilm",
        "architectures": ["LilmForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_lilm.LilmPreTrainedConfig",
            "AutoModelForCausalLM": "modeling_lilm.LilmForCausalLM",
        },
        **asdict(trained.model.config),
    }


def _generation_config(trained: TrainedModel, rows: int) -> dict[str, Any]:
    """Give the defaults of `lightning generate`. Those of transformers keep the top 50 tokens."""
    unused = list(range(trained.tokenizer.vocab_size, rows))
    return {
        "do_sample": True,
        "top_k": 0,
        # Not max_length, for which transformers warns at every call that gives max_new_tokens.
        "max_new_tokens": min(DEFAULT_NEW_TOKENS, max(trained.context_length // 2, 1)),
        "suppress_tokens": unused or None,
    }


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"
