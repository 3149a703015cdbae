"""The settings of a command, as `parser.parse` gives them.

Each key is declared once, with its type, default, meaning and roles: here, in `LilmConfig` or in
the signature of `LilmDataModule`. `roles.py` says what the roles mean.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from jsonargparse.typing import PositiveInt

from lilm_lightning.config.yaml_file import local_path

#: A `class_path` and, if the class takes any, its `init_args`.
ClassSpec = dict[str, Any]

#: Where they differ from Lightning's.
TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    # Tensors made in inference mode break FSDP's gathering.
    "inference_mode": False,
}


@dataclass
class ModelSettings:
    """The `model` section. Its `config` holds the fields of `LilmConfig`.

    Args:
        optimizer: AdamW, Muon, ScaledMuon, or the class path of any torch optimizer. Its rate is
            model.optimizer.lr.
        schedule: Cosine, WarmupStableDecay, or the class path of a Schedule.
        objective: What a step minimises. It takes a class path.
        init_from: First weights: a checkpoint, a run, an export, a state_dict, or a Hugging Face
            model's name or folder.
        compile: Compile each layer and the loss with torch.compile.
    """

    config: dict[str, Any]
    optimizer: ClassSpec
    schedule: Annotated[ClassSpec, "piecewise", "stage"]
    objective: Annotated[ClassSpec, "stage"]
    init_from: Annotated[str | None, "content", "scoring"] = None
    compile: Annotated[bool, "speed"] = False


@dataclass(kw_only=True)
class Settings:
    """Plain values only. `data` and `trainer` hold the arguments of LilmDataModule and Trainer.

    Args:
        name: Names the run. By default, as the first config file.
        seed_everything: Fixes the initial weights, the data order and dropout.
        ckpt_path: A checkpoint, a run, runs:/ID, `last` or OWNER/NAME.
        size: Layers, from which the rest follows. 16 is lilm1-200m.
        tokens_per_parameter: The run's length, by the model's size.
        stages: By name, each stage's `steps` and what changes there.
        tags: Tags for the MLflow run.
        validate_every: Optimizer steps between validations.
        checkpoint_every: Optimizer steps between checkpoints.
        keep_checkpoints: The newest so many are kept, and the best.
        keep_every: Keep a checkpoint at each multiple of this.
        upload_checkpoints: Send checkpoints to the MLflow run's artifacts.
        hang_timeout: Seconds that a rank waits for the others in a step.
        sample_prompts: Prompts to continue at each validation.
        sample_tokens: The most tokens to add to each prompt.
        average: Score the mean of the last so many checkpoints.
    """

    name: Annotated[str, "label", "scoring"] = ""
    seed_everything: int = 0
    model: ModelSettings
    data: dict[str, Any]
    trainer: dict[str, Any]
    ckpt_path: Annotated[str | None, "label", "local", "scoring"] = None
    size: Annotated[int | None, "shorthand", "local"] = None
    tokens_per_parameter: Annotated[float | None, "shorthand", "local"] = None
    stages: Annotated[dict[str, Any], "piecewise"] = field(default_factory=dict)
    tags: Annotated[dict[str, str], "label", "local", "scoring"] = field(default_factory=dict)
    validate_every: Annotated[PositiveInt, "record"] = 500
    checkpoint_every: Annotated[PositiveInt, "label"] = 500
    keep_checkpoints: Annotated[PositiveInt, "label", "retention"] = 3
    keep_every: Annotated[PositiveInt | None, "label", "retention"] = None
    upload_checkpoints: Annotated[bool, "label", "retention", "local"] = False
    hang_timeout: Annotated[PositiveInt, "label", "local"] = 600
    sample_prompts: Annotated[list[str], "record"] = field(default_factory=list)
    sample_tokens: Annotated[PositiveInt, "record", ("limit", 2**24)] = 100
    average: Annotated[PositiveInt, "local", "scoring"] = 1

    @property
    def root(self) -> Path:
        """The folder that run folders go in."""
        return root_folder(self.trainer["default_root_dir"])

    def as_dict(self) -> dict[str, Any]:
        """Copy the settings that a run records. They parse back to the same experiment."""
        settings = asdict(self)
        for key in ("ckpt_path", "tags", "size", "tokens_per_parameter"):
            del settings[key]
        if self.average == 1:
            del settings["average"]
        if not self.stages:
            del settings["stages"]
        return settings


def root_folder(value: Any) -> Path:
    """Read the value of `trainer.default_root_dir`, which may be None."""
    folder = value or TRAINER_DEFAULTS["default_root_dir"]
    return local_path("trainer.default_root_dir", str(folder))
