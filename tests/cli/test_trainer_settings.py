import inspect
from dataclasses import fields
from types import NoneType
from typing import get_args

from lightning.pytorch import Trainer

from lilm_lightning.config.settings import FIELDS
from lilm_lightning.config.trainer_settings import TrainerSettings

LIGHTNINGS = inspect.signature(Trainer).parameters


def test_the_keys_and_defaults_are_the_trainers_but_for_six():
    ours = {field.name: field.default for field in fields(TrainerSettings)}
    assert list(ours) == list(LIGHTNINGS)
    changed = {key: value for key, value in ours.items() if value != LIGHTNINGS[key].default}
    assert changed == {
        "default_root_dir": "runs",
        "gradient_clip_val": 1.0,
        "log_every_n_steps": 10,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "inference_mode": False,
    }


def test_each_key_takes_text_and_null_as_the_trainer_does():
    def takes(kind):
        members = set(get_args(kind) or [kind])
        return NoneType in members, str in members, members - {NoneType} == {str}

    ours = {key: takes(FIELDS[f"trainer.{key}"].type) for key in LIGHTNINGS}
    assert ours == {key: takes(parameter.annotation) for key, parameter in LIGHTNINGS.items()}
