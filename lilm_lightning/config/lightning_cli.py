"""LightningCLI, with layered files, settings from checkpoints, and short errors."""

import copy
import json
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from jsonargparse.typing import PositiveInt
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from lilm_lightning.checkpoints import checkpoint as origins
from lilm_lightning.checkpoints import weights
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.config import parse_errors, trainer_settings
from lilm_lightning.config.command_line import CommandLine
from lilm_lightning.config.identity import PLACEMENT
from lilm_lightning.config.merging import merge
from lilm_lightning.data import LilmDataModule, Source, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig
from lilm_lightning.optim import parameter_groups
from lilm_lightning.training import LilmModule


class Experiment(LightningCLI):
    """A command's settings, with its data module. Nothing is allocated until it is asked for."""

    datamodule: LilmDataModule

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        self.command_line = CommandLine(arguments)
        self.origin: Checkpoint | None = None
        trainer_settings.silence_announcements()
        super().__init__(
            LilmModule,
            LilmDataModule,
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "prog": f"lightning {command}",
                "description": "Later config files win over earlier ones, and flags over files.",
                "exit_on_error": False,
                "allow_abbrev": False,
                "dump_header": None,
            },
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(LilmModule, "model")
        # Without Lightning's sub_configs, which would read `train: text.txt` as a config file.
        parser.add_class_arguments(LilmDataModule, "data")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in trainer_settings.DEFAULTS.items()})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for flag, kind, default, text in (
            ("name", str | None, None, "Names the run. By default, the first config file's stem."),
            ("ckpt_path", str | None, None, "A checkpoint, a run folder, or `last`."),
            ("tags", dict[str, str], {}, "Tags for the MLflow run."),
            ("validate_every", PositiveInt, 500, "Optimizer steps between validations."),
            ("checkpoint_every", PositiveInt, 500, "Optimizer steps between checkpoints."),
            ("keep_checkpoints", PositiveInt, 3, "The newest so many are kept, and the best."),
            ("sample_prompts", list[str], [], "Prompts to continue at each validation."),
            ("sample_tokens", PositiveInt, 100, "The most tokens to add to each prompt."),
        ):
            parser.add_argument(f"--{flag}", type=kind, default=default, help=text)
        # Left out, the first follows the tokenizer and the second is filled in by `merge`.
        parser.set_defaults({"model.config.vocab_size": None, "model.optimizer": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        layers = self.command_line.layers()
        self.config = self._parse(layers)
        files = self.command_line.files
        name = self.config.name or (files[0].stem if files else None)
        if ckpt_path := self.config.ckpt_path:
            if ckpt_path == "last" and not name and self.command == "fit":
                raise UserError("--ckpt_path last needs the run's name. Give --config or --name.")
            inherited = self._open_origin(ckpt_path, name)
            # A complete experiment stands for itself, so that a deleted line means the default.
            own = merge(layers[: len(files)])
            is_complete = "train" in own.get("data", {}) and "config" in own["model"]
            if not (is_complete and self.command == "fit"):
                self.config = self._parse([inherited, *layers])
        name = self.config.name = self.config.name or name or "lilm"
        if name in (".", "..") or any(character in name for character in "/\\\0"):
            raise UserError(f"name is {name!r}, but it names a folder. Leave out slashes.")
        seed = self.config.seed_everything
        if isinstance(seed, bool) or not 0 <= seed < 2**32:
            raise UserError(f"seed_everything is {seed}. Give a number from 0 to {2**32 - 1}.")
        trainer_settings.refuse_replaced(self.config.trainer)

    def _parse(self, layers: list[dict[str, Any]]) -> Namespace:
        settings = merge(layers)
        if isinstance(settings.get("name"), int | float):
            settings["name"] = str(settings["name"])
        try:
            from_files = self.parser.parse_object(settings)
            return self.parser.parse_args(self.command_line.other_flags, namespace=from_files)
        except ArgumentError as error:
            raise parse_errors.explain(str(error), self._known_keys()) from error

    def _known_keys(self) -> Iterator[str]:
        yield from ("model", "model.config", "data", "trainer", "model.optimizer.lr")
        yield from self.parser.get_defaults().keys()
        for split in ("train", "val", "test"):
            yield from (f"data.{split}.{field.name}" for field in fields(Source))

    def _open_origin(self, ckpt_path: str, name: str | None) -> dict[str, Any]:
        """Find the checkpoint, and give the settings that it passes on."""
        if self.command == "fit":
            self.origin, saved = origins.to_resume(ckpt_path, self.root / (name or ""))
            saved = copy.deepcopy(saved)
            for key in PLACEMENT:
                saved.get("trainer", {}).pop(key, None)
            return saved
        self.origin = origins.to_evaluate(ckpt_path, self.root, name)
        saved = self.origin.settings
        # No class paths: scoring someone else's checkpoint must not run code that it names.
        return {
            "name": saved.get("name"),
            "seed_everything": saved.get("seed_everything", 0),
            "model.config": self.origin.config,
            "data": saved["data"],
            "trainer.precision": saved.get("trainer", {}).get("precision"),
        }

    @property
    def root(self) -> Path:
        return Path(self.config.trainer.default_root_dir or "runs")

    def settings(self) -> dict[str, Any]:
        """Every setting, as plain values that parse back to the same experiment."""
        dumped = self.parser.dump(self.config, format="json", skip_unset=False)
        settings: dict[str, Any] = json.loads(dumped)
        settings.pop("ckpt_path")
        settings.pop("tags")
        first = ("name", "seed_everything", "model", "data")
        return {key: settings[key] for key in first} | settings

    def _arguments(self, key: str) -> dict[str, Any]:
        """A section's values, with every class_path in it turned into its object."""
        with _blame(key):
            section = Namespace({key: self.config[key]})
            return dict(vars(self.parser.instantiate(section, instantiate_groups=False)[key]))

    def instantiate_classes(self) -> None:
        self.datamodule = LilmDataModule(**self._arguments("data"))
        source = self.origin or self._checkpoint_in_init_from()
        if source:
            setting = self.settings()["data"]["tokenizer"]
            # The saved one spares a download or a training. A file may have been edited, though.
            is_same = setting == source.settings["data"].get("tokenizer", "bytes")
            if is_same and not Path(str(setting)).exists():
                self.datamodule.use_tokenizer(Tokenizer.from_state(source.module["tokenizer"]))

    def _checkpoint_in_init_from(self) -> Checkpoint | None:
        init_from = self.config.model.init_from
        path = weights.own_checkpoint(Path(init_from)) if init_from else None
        return Checkpoint.read(path) if path else None

    def build_module(self) -> LilmModule:
        """On the meta device, and checked against the data and the checkpoint."""
        config, origin = self.config.model.config, self.origin
        if origin:
            weights.require_same_tokenizer(
                origin.module["tokenizer_fingerprint"],
                self.datamodule.tokenizer.fingerprint,
                f"{origin.path}, which has {origin.settings['data'].get('tokenizer', 'its own')}",
            )
        if config.vocab_size is None:
            config.vocab_size = self.datamodule.tokenizer.vocab_size
        arguments = self._arguments("model")
        with _blame("model.config"), torch.device("meta"):
            arguments["config"] = LilmConfig(**vars(config))
            module = LilmModule(**arguments)
        config.n_conv_layers = module.config.n_conv_layers  # layer_types may have decided it.
        if origin:
            weights.require_same_architecture(origin.config, module.config, str(origin.path))
            if module.init_from not in (None, origin.settings["model"].get("init_from")):
                raise UserError("model.init_from and --ckpt_path both give weights. Drop one.")
            module.init_from = None
        module.check_fits(self.datamodule)
        with _blame("model.optimizer"):
            module.make_optimizer(parameter_groups(module.model, module.model.head))
        return module

    def build_trainer(self, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
        given = self._arguments("trainer")
        with _blame("trainer"):
            return Trainer(**trainer_settings.completed(given, callbacks, loggers))


@contextmanager
def _blame(key: str) -> Iterator[None]:
    """Classes refuse impossible settings with a ValueError that names the field."""
    try:
        yield
    except (ValueError, ImportError, MisconfigurationException) as error:
        raise UserError(f"In {key}: {parse_errors.reasons(str(error))}") from error
