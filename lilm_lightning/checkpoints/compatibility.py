"""Checking that saved weights suit a model: the same architecture, and the same shapes."""

from dataclasses import asdict, fields
from typing import Any, get_args

from torch import Tensor

from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel

# The fields that may change while the weights still fit.
_SAME_WEIGHTS = {
    field.name for field in fields(LilmConfig) if "same_weights" in get_args(field.type)
}
EMBEDDING = "embed_tokens.weight"


def config_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """Give the fields of a saved config that a run from its weights takes over."""
    default = asdict(LilmConfig())
    rope = {key for key in default if key.startswith("rope_")}
    kept = (default.keys() - _SAME_WEIGHTS | rope | {"init"}) & saved.keys()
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
        if key not in _SAME_WEIGHTS and there[key] != value
    ]
    if differences:
        lines = "\n".join(differences)
        raise UserError(
            f"The architecture differs from that of {where}:\n{lines}\n"
            "Use its values, or train a new model without it."
        )


def checked_weights(saved: dict[str, Any], model: LilmModel, where: str) -> dict[str, Tensor]:
    """Give the weights under the model's own keys, and refuse any that is absent or misshapen."""
    # Wrappers such as DDP and torch.compile leave their names in the keys.
    weights = {str(key).replace("_orig_mod.", ""): value for key, value in saved.items()}
    prefix = next((key.removesuffix(EMBEDDING) for key in weights if key.endswith(EMBEDDING)), "")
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
