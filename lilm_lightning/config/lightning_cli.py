"""From parsed settings to the data module, the LightningModule and the Trainer."""

import json
from fractions import Fraction
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from lilm_lightning.callbacks.step_counting import planned_steps
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.weights import (
    Weights,
)
from lilm_lightning.config import sizing, trainer_settings
from lilm_lightning.config.course import Course
from lilm_lightning.config.identity import Identity
from lilm_lightning.config.parsing import ParsedSettings, blame
from lilm_lightning.config.stages import timeline_stages
from lilm_lightning.config.user_code import class_paths, source_hash
from lilm_lightning.data import LilmDataModule
from lilm_lightning.model import LilmConfig
from lilm_lightning.model.user_mixers import layer_class
from lilm_lightning.optim import parameter_groups
from lilm_lightning.training import LilmModule
from lilm_lightning.training.starting_point import StartingPoint


class Experiment(ParsedSettings):
    """A command's settings, with its data module. Nothing is allocated until it is asked for."""

    datamodule: LilmDataModule
    #: What it goes on from, or else the weights that it starts with.
    checkpoint: Checkpoint | None
    weights: Weights | None
    #: The one that `build_module` gave last.
    module: LilmModule

    def instantiate_classes(self) -> None:
        self.go_on_from(self.resumption.checkpoint)

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        """Or, with None, from the start. It makes a new data module."""
        self.checkpoint, self.weights = checkpoint, None
        self._pin_first_weights()
        data = self.datamodule = LilmDataModule(**self.settings()["data"])
        data.seed = self.config.seed_everything
        data.only_for(self.command)
        if self.stages:
            data.use_stages(timeline_stages(self.stages, self._stage_settings))
        scores_only = self.command == "test" or (self.command == "validate" and not data.holds_out)
        source = checkpoint or (self.weights.saved if self.weights else None)
        self._start = StartingPoint(source, resumes=checkpoint is not None)
        self._start.set_up_data(data, scores_only=scores_only)
        if hasattr(self, "module"):
            data.tokenizers.ask_servers()
            self.build_module()

    def _pin_first_weights(self) -> None:
        model, checkpoint, first = self.config.model, self.checkpoint, self.first_weights
        if checkpoint:
            began_with = checkpoint.settings["model"].get("init_from")
            first.require_none_but(began_with, checkpoint.tags)
            model.init_from = began_with if self.command == "fit" else None
            self._start_tags = self.resumption.start_tags()
        else:
            self.weights = first.weights()
            model.init_from = self.weights and self.weights.pinned
            self._start_tags = {} if self._needs_no_weights() else first.tags()

    def _needs_no_weights(self) -> bool:
        """A plan is not worth the download of a model."""
        return self.command == "plan" and bool(self.weights and self.weights.imported)

    def build_module(self) -> LilmModule:
        """On the meta device, and checked against the data and the checkpoint."""
        self._build_module()
        if self.config.tokens_per_parameter and self.command not in ("validate", "test"):
            self._set_length(self.config.tokens_per_parameter)
            self.config.tokens_per_parameter = None
        return self.module

    def settle_length(self) -> None:
        """Turn `tokens_per_parameter` into steps, which takes the tokenizer and the model."""
        if self.config.tokens_per_parameter:
            self.build_module()

    def _set_length(self, tokens_per_parameter: float) -> None:
        data, checkpoint = self.datamodule, self.checkpoint
        parameters = sum(parameter.numel() for parameter in self.module.model.parameters())
        tokens = Fraction(tokens_per_parameter) * parameters
        shares = [
            (s.name, s.end - s.start if s.end else 1, s.tokens_per_step)
            for s in data.timeline.stages
        ]
        lengths = sizing.steps_for(tokens, shares)
        if self.stages:
            for stage, steps in zip(self.stages.values(), lengths, strict=True):
                stage["steps"] = steps
            self.config.stages = self.stages
            data.use_stages(timeline_stages(self.stages, self._stage_settings))
        elif checkpoint:  # Its steps may have been of another size.
            left = sizing.nearest_steps(tokens - checkpoint.tokens_seen, shares[0][2])
            lengths = [max(checkpoint.step + left, 1)]
        self.config.trainer.max_steps = sum(lengths)

    def _build_module(self) -> None:
        config = self.config.model.config
        # The setting leaves out a template's control tokens, so that a chat stage changes nothing
        # before it.
        tokenizer = self.datamodule.tokenizer
        plain_size = tokenizer.vocab_size - len(tokenizer.added)
        if (size := config.vocab_size) is None:
            size = config.vocab_size = plain_size
        size = max(size, tokenizer.vocab_size) if size >= plain_size else size
        arguments = self._arguments("model")
        with blame("model.config"), torch.device("meta"):
            arguments["config"] = LilmConfig(**vars(config) | {"vocab_size": size})
            module = self.module = LilmModule(**arguments | {"init_from": None})
        config.n_conv_layers = module.config.n_conv_layers  # layer_types may have decided it.
        module.start_from(self._start, self.datamodule, reads_weights=not self._needs_no_weights())
        with blame("model.optimizer"):
            self.peak_rate()

    def peak_rate(self) -> float | None:
        optimizer = self.module.make_optimizer(parameter_groups(self.module.model))
        rate: float | None = optimizer.param_groups[0].get("lr")
        return rate

    def tags(self) -> dict[str, str]:
        """What the settings refer to, by content. Build the module and prepare the data first."""
        data, model, settings = self.datamodule, self.module.model, self.settings()
        tags = self._start_tags | {
            "experiment.id": "",
            "model.parameters": str(sum(parameter.numel() for parameter in model.parameters())),
            "model.flops_per_token": str(model.flops_per_token(data.seq_len)),
            "data.tokenizer.fingerprint": data.tokenizer.fingerprint,
        }
        tags |= {key: f"{value:g}" for key, value in self.sizing.items()}
        for kind, splits in (
            ("fingerprint", data.fingerprints()),
            ("text_fingerprint", data.text_fingerprints()),
        ):
            tags |= {f"data.{split}.{kind}": json.dumps(found) for split, found in splits.items()}
        if self.stages:
            mixtures = {stage.name: data.prepared.mixture(stage) for stage in data.timeline.stages}
            tags["data.stages"] = json.dumps(mixtures)
        classes: dict[str, list[Any]] = {
            "model.optimizer": [*class_paths(settings["model"]["optimizer"])],
            "model.schedule": [*class_paths(settings["model"]["schedule"])],
            "model.config.layer_types": [*map(layer_class, self.module.config.layer_kinds)],
            "trainer.callbacks": [*class_paths(settings["trainer"]["callbacks"])],
            "stages": [*class_paths(self.stages)],
        }
        hashes = {
            f"code.{key}": source_hash(dict.fromkeys(kinds)) for key, kinds in classes.items()
        }
        return tags | {key: found for key, found in hashes.items() if found}

    def identity(self) -> Identity:
        """Of a run from its start."""
        return Identity.of(self.settings(), self.tags())

    def course(self) -> Course:
        trainer, data = self.config.trainer, self.datamodule
        steps = int(trainer.fast_dev_run) or planned_steps(
            trainer.max_steps, trainer.max_epochs, data
        )
        return Course(self.settings(), self.tags(), data, self.module.schedule, steps)

    def build_trainer(self, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
        given = self._arguments("trainer")
        with blame("trainer"):
            return Trainer(**trainer_settings.completed(given, callbacks, loggers))
