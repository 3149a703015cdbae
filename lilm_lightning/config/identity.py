"""Which settings decide a run's result, and which only say where and how it runs."""

from dataclasses import asdict
from typing import Any

from lilm_lightning.redaction import redact
from lilm_lightning.runs.flat_settings import flatten

# A checkpoint moves between machines, so it does not pass these on.
PLACEMENT = ("accelerator", "strategy", "devices", "num_nodes")

_TRAINER_KEYS_THAT_MATTER = (
    "max_steps",
    "min_steps",
    "max_epochs",
    "max_time",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_val_batches",
)
_OTHER_KEYS_THAT_DO_NOT = (
    "ckpt_path",
    "validate_every",
    "checkpoint_every",
    "keep_checkpoints",
    "sample_prompts",
    "sample_tokens",
    "model.compile",
    "model.init_from",
    "model.config.activation_checkpointing",
    "model.config.use_native_gqa",
    "data.micro_batch_size",
    "data.test",
    "data.test_stride",
    # Compared by content instead.
    "data.tokenizer",
)


def deciding(settings: dict[str, Any]) -> dict[str, Any]:
    """The flat settings that make an experiment the one it is."""

    def matters(key: str) -> bool:
        if key.startswith("trainer."):
            return key.split(".")[1] in _TRAINER_KEYS_THAT_MATTER
        return not any(f"{key}.".startswith(f"{other}.") for other in _OTHER_KEYS_THAT_DO_NOT)

    return {key: value for key, value in flatten(redact(settings)).items() if matters(key)}


def differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    from lilm_lightning.model import LilmConfig  # Here, as `compare` need not wait for torch.

    old, new = deciding(before), deciding(after)
    # A model field that is newer than a checkpoint had its default then.
    old = deciding({"model": {"config": asdict(LilmConfig())}}) | old
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
