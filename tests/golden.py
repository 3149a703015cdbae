"""The reference implementation's float32 results for a small model."""

import json
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from lilm_lightning.model import LilmConfig, LilmModel

PATH = Path(__file__).parent / "fixtures" / "golden.safetensors"
TENSORS = load_file(PATH)
WEIGHTS = {k.removeprefix("weight/"): v for k, v in TENSORS.items() if k.startswith("weight/")}
INPUTS, TARGETS = TENSORS["tokens"][:, :-1], TENSORS["tokens"][:, 1:]
with safe_open(PATH, "pt") as file:
    CONFIG = LilmConfig(**json.loads(file.metadata()["config"]))


def model(**changes):
    built = LilmModel(replace(CONFIG, **changes))
    built.load_state_dict(WEIGHTS, strict=True)
    return built.eval()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_gradients_match(built):
    for name, parameter in built.named_parameters():
        assert error(parameter.grad, TENSORS[f"grad/{name}"]) < 1e-5, name
