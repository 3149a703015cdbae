"""LightningCLI, with layered files, settings from checkpoints, and short errors."""

import json
import re
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace, get_loader, set_loader
from jsonargparse.typing import PositiveInt
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from lilm_lightning.checkpoints import lineage
from lilm_lightning.checkpoints.checkpoint import RUNS, Checkpoint, NoCheckpoint
from lilm_lightning.checkpoints.weights import (
    Weights,
    require_same_architecture,
    require_same_tokenizer,
)
from lilm_lightning.config import inheritance, parse_errors, trainer_settings
from lilm_lightning.config.command_line import CommandLine
from lilm_lightning.config.course import Course
from lilm_lightning.config.identity import START_TAGS, Identity
from lilm_lightning.config.limits import local_path
from lilm_lightning.config.merging import given_keys, merge
from lilm_lightning.config.stages import resolve, timeline_stages
from lilm_lightning.config.user_code import class_paths, source_hash
from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig
from lilm_lightning.model.layers import Block
from lilm_lightning.optim import parameter_groups
from lilm_lightning.redaction import redact, without_redacted
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.training import LilmModule
from lilm_lightning.training.step_counting import planned_steps

_FINDING_KEYS = ("name", "ckpt_path", "trainer.default_root_dir", "upload_checkpoints")
_RETENTION_KEYS = ("keep_checkpoints", "keep_every", "upload_checkpoints")


def _load_keeping_text(text: str) -> Any:
    """jsonargparse reads each string as YAML once more, where `---` or `# x` is nothing."""
    value = get_loader("yaml")(text)
    return text if value is None and text.strip() != "null" else value


set_loader("lilm", _load_keeping_text, exceptions=(yaml.YAMLError, ValueError))


class Experiment(LightningCLI):
    """A command's settings, with its data module. Nothing is allocated until it is asked for."""

    datamodule: LilmDataModule
    #: The one that `build_module` gave last.
    module: LilmModule

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        self.command_line = CommandLine(arguments)
        #: What it goes on from, or else the weights that it starts with.
        self.checkpoint: Checkpoint | None = None
        self.weights: Weights | None = None
        #: Whether the user named one file, where a run would leave the choice to us.
        self.names_one_checkpoint = False
        #: As a record keeps them, and the whole settings of each.
        self.stages: dict[str, Any] = {}
        self._stage_settings: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.retention_record: dict[str, Any] = {}
        self._start_tags: dict[str, str] = {}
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
                "parser_mode": "lilm",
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
            ("ckpt_path", str | None, None, "A checkpoint, a run, runs:/ID, or `last`."),
            ("stages", dict[str, Any], {}, "By name, each stage's `steps` and what changes there."),
            ("tags", dict[str, str], {}, "Tags for the MLflow run."),
            ("validate_every", PositiveInt, 500, "Optimizer steps between validations."),
            ("checkpoint_every", PositiveInt, 500, "Optimizer steps between checkpoints."),
            ("keep_checkpoints", PositiveInt, 3, "The newest so many are kept, and the best."),
            ("keep_every", PositiveInt | None, None, "Keep a checkpoint at each multiple of this."),
            ("upload_checkpoints", bool, False, "Send checkpoints to the MLflow run's artifacts."),
            (
                "hang_timeout",
                PositiveInt,
                600,
                "Seconds without progress that end a distributed run.",
            ),
            ("sample_prompts", list[str], [], "Prompts to continue at each validation."),
            ("sample_tokens", PositiveInt, 100, "The most tokens to add to each prompt."),
        ):
            parser.add_argument(f"--{flag}", type=kind, default=default, help=text)
        # Left out, the first follows the tokenizer and the second is filled in by `merge`.
        parser.set_defaults({"model.config.vocab_size": None, "model.optimizer": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        layers, files = self.command_line.layers(), self.command_line.files
        flags = self.command_line.other_flags
        prints = [flag for flag in flags if flag.startswith("--print_config")]
        flags = [flag for flag in flags if flag not in prints]
        given = given_keys(layers)
        # The other settings may make sense only over the checkpoint's.
        goes_on = given.get("ckpt_path") or "ckpt_path" in self.command_line.flags()
        finding = {key: given[key] for key in _FINDING_KEYS if key in given}
        self.config = self._parse(merge([finding] if goes_on else layers), flags)
        name = self.config.name or (files[0].stem if files else None)
        if goes_on:
            layers = self._inherit(layers, name, flags)
        self._apply_stages(layers)
        name = self.config.name = self.config.name or name or "lilm"
        if name in (".", "..") or any(character in name for character in "/\\\0"):
            raise UserError(f"name is {name!r}, but it names a folder. Leave out slashes.")
        seed = self.config.seed_everything
        if isinstance(seed, bool) or not 0 <= seed < 2**32:
            raise UserError(f"seed_everything is {seed}. Give a number from 0 to {2**32 - 1}.")
        if self.config.data.skip_batches and not self.checkpoint:
            raise UserError(
                "data.skip_batches needs a checkpoint to go on from.\nGive --ckpt_path."
            )
        saved = self.checkpoint.settings if self.checkpoint else None
        trainer_settings.check(self.settings(), self.command, saved)
        trainer = self.config.trainer
        if self.config.upload_checkpoints and False in (
            trainer.logger,
            trainer.enable_checkpointing,
        ):
            raise UserError(
                "upload_checkpoints needs MLflow and checkpoints.\n"
                "Drop it, or leave trainer.logger and trainer.enable_checkpointing on."
            )
        if prints:
            print(
                yaml.safe_dump(
                    redact(self._dump(self.config)), sort_keys=False, allow_unicode=True
                ),
                end="",
            )
            raise SystemExit(0)

    def _parse(self, settings: dict[str, Any], flags: Sequence[str] = ()) -> Namespace:
        settings = without_redacted(settings)
        if isinstance(settings.get("name"), int | float):
            settings["name"] = str(settings["name"])
        stages = settings.pop("stages", {})
        try:
            config = self.parser.parse_args(
                list(flags), namespace=self.parser.parse_object(settings)
            )
        except ArgumentError as error:
            raise parse_errors.explain(str(error), self._known_keys()) from error
        config.stages = stages
        return config

    def _dump(self, config: Namespace) -> dict[str, Any]:
        dumped = self.parser.dump(config, format="json", skip_unset=False, skip_validation=True)
        settings: dict[str, Any] = json.loads(dumped)
        return settings

    def _inherit(
        self, layers: list[dict[str, Any]], name: str | None, flags: list[str]
    ) -> list[dict[str, Any]]:
        """Find the checkpoint, and put the settings that it passes on under the user's."""
        ckpt_path, files, root = self.config.ckpt_path, self.command_line.files, self.root
        if not ckpt_path:
            self.config = self._parse(merge(layers), flags)
            return layers
        self.names_one_checkpoint = Path(ckpt_path).expanduser().is_file()
        given = given_keys(layers) | self.command_line.flags()
        try:
            fetches = self.config.upload_checkpoints or not files
            self.checkpoint = found = Checkpoint.find(
                ckpt_path, root, name, fetches, newest_anywhere=self.command == "fit"
            )
            run, saved, tags = found.run, found.settings, found.tags
        except NoCheckpoint as missing:
            if self.command in ("validate", "test") or not (missing.run or name):
                raise
            if (run := missing.run) is None:
                self.config = self._parse(merge(layers), flags)
                return layers
            # It ended before its first save, so it starts again from where it began.
            saved, tags = run.settings(), run.info().tags
            if parent := saved.pop("ckpt_path", None):
                self.checkpoint, self.names_one_checkpoint = Checkpoint.read(Path(parent)), True
                given.setdefault("data.skip_batches")
            self._start_tags = {key: tags[key] for key in START_TAGS if key in tags}

        own = given_keys(layers[: len(files)])
        has_config = any(key.startswith("model.config.") for key in own)
        has_train = any(re.match(r"(stages\.[^.]+\.)?data\.train\b", key) for key in own) and (
            any(key.startswith("data.") for key in own)
        )
        if self.command in ("validate", "test"):
            assert self.checkpoint is not None
            # A staged run's config changes on the way, and the checkpoint has the one that counts.
            layers = [inheritance.to_score(saved, self.checkpoint.config), *layers]
        elif self.command == "inspect":
            layers = [inheritance.to_inspect(saved), *layers]
        # A complete experiment stands for itself, so that a deleted line means the default.
        elif not (has_train and has_config):
            is_own = inheritance.is_own(run, saved, tags, root)
            inherited, self.notes = inheritance.to_train(saved, given, is_own=is_own)
            if run and "study" in run.info().tags:  # Only the study writes in its folder.
                inherited["trainer"].pop("default_root_dir", None)
            layers = [inherited, *layers]
        self.config = self._parse(merge(layers), flags)

        # The batches are passed over once, at the start of the run that asks for it.
        began_so = (
            run and run.settings()["data"].get("skip_batches") == self.config.data.skip_batches
        )
        if "data.skip_batches" not in given or (began_so and not self.names_one_checkpoint):
            self.config.data.skip_batches = 0
        if self.command == "fit" and run:
            self._keep_retention(run, saved)
        return layers

    def _keep_retention(self, run: RunFolder, saved: dict[str, Any]) -> None:
        """What an earlier flag asked to keep stays kept, until a flag or an edit says otherwise."""
        record = json.loads(run.info().tags.get("retention", "{}"))
        in_files = given_keys(map(read_yaml, self.command_line.files))
        for key in _RETENTION_KEYS:
            before, in_files_before = record.get(key, (saved.get(key), in_files.get(key)))
            is_told = key in self.command_line.flags() or in_files.get(key) not in (
                None,
                in_files_before,
            )
            now = self.config[key]
            keeps_less = (
                (now or 0) < (before or 0) if key != "keep_every" else before and now != before
            )
            if keeps_less and not is_told:
                self.config[key] = before
                self.notes.append(f"{key} stays {before}, as the run had it. --{key} changes it.")

    def _apply_stages(self, layers: list[dict[str, Any]]) -> None:
        """The first stage's settings become the experiment's own."""
        stages, self.config.stages = self.config.stages, {}
        if not stages or (self.command in ("validate", "test") and self.checkpoint):
            return
        base = self._dump(self.config)
        self.stages, self._stage_settings = resolve(
            base, stages, lambda s: self._dump(self._parse(s))
        )
        (name, first), *_ = self.stages.items()
        steps, flags = (
            sum(stage["steps"] for stage in self.stages.values()),
            self.command_line.flags(),
        )
        if key := next((key for key in flags if key in first), None):
            raise UserError(f"stages.{name} goes over --{key}.\nGive --stages.{name}.{key}.")
        # A length under the stages gives way to them, but one on top of them would be ignored.
        last = max(
            n
            for n, layer in enumerate(layers)
            if any(str(key).startswith("stages") for key in layer)
        )
        above = given_keys(layers[last + 1 :]) | flags
        trainer = self.config.trainer
        for key, agrees in (("max_steps", (steps, -1)), ("max_epochs", (None, -1))):
            if f"trainer.{key}" in above and trainer[key] not in agrees:
                raise UserError(
                    f"The stages set the run's length.\nDrop trainer.{key}, and change their steps."
                )
        self.config = self._parse(
            merge([self._stage_settings[0], {"trainer": {"max_steps": steps, "max_epochs": None}}])
        )
        self.config.stages = self.stages

    def _known_keys(self) -> Iterator[str]:
        yield from ("model", "model.config", "data", "trainer", "model.optimizer.lr")
        yield from self.parser.get_defaults().keys()
        for split in ("train", "val", "test"):
            yield from (f"data.{split}.{field.name}" for field in fields(Source))

    @property
    def root(self) -> Path:
        return local_path(
            "trainer.default_root_dir", str(self.config.trainer.default_root_dir or RUNS)
        )

    def settings(self) -> dict[str, Any]:
        """Every setting, as plain values that parse back to the same experiment."""
        settings = self._dump(self.config)
        settings.pop("ckpt_path")
        settings.pop("tags")
        if not self.stages:
            del settings["stages"]
        first = ("name", "seed_everything", "model", "data")
        return {key: settings[key] for key in first} | settings

    def _arguments(self, key: str) -> dict[str, Any]:
        """A section's values, with every class_path in it turned into its object."""
        with _blame(key):
            section = Namespace({key: self.config[key]})
            return dict(vars(self.parser.instantiate(section, instantiate_groups=False)[key]))

    def instantiate_classes(self) -> None:
        data = self.datamodule = LilmDataModule(**self.settings()["data"])
        data.seed, data.has_fixed_start = self.config.seed_everything, True
        if self.stages:
            data.use_stages(timeline_stages(self.stages, self._stage_settings))
        in_files = given_keys(map(read_yaml, self.command_line.files))
        self.retention_record = {k: [self.config[k], in_files.get(k)] for k in _RETENTION_KEYS}
        self.go_on_from(self.checkpoint)

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        """Or, with None, from the start."""
        model, data = self.config.model, self.datamodule
        self.checkpoint, self.weights = checkpoint, None
        if checkpoint:
            began_with = checkpoint.settings["model"].get("init_from")
            # What was typed has become one file since.
            if model.init_from not in (None, began_with, checkpoint.tags.get("init_from.given")):
                raise UserError("model.init_from and --ckpt_path both give weights. Drop one.")
            self._start_tags = {
                k: v for k, v in checkpoint.tags.items() if k.startswith("init_from.")
            }
            model.init_from = began_with if self.command == "fit" else None
        elif model.init_from:
            self.weights = Weights.find(model.init_from, self.root)
            pinned = {
                "init_from.given": model.init_from,
                "init_from.fingerprint": self.weights.fingerprint(),
            }
            self._start_tags = pinned | {k: v for k, v in self._start_tags.items() if k in pinned}
            model.init_from = str(self.weights.path)
        if source := checkpoint or (self.weights and self.weights.checkpoint):
            # The saved one spares a download or a training. A file may have been edited, though.
            setting = self.config.data.tokenizer
            if (
                setting == source.settings["data"].get("tokenizer", "bytes")
                and not Path(setting).exists()
            ):
                data.use_tokenizer(source.tokenizer)
        if checkpoint:
            named = checkpoint.settings["data"].get("tokenizer", "its own")
            where = f"{checkpoint.path}, which has {named}"
            require_same_tokenizer(
                checkpoint.tokenizer.fingerprint, data.tokenizer.fingerprint, where
            )
            lineage.go_on_from(data, checkpoint, scores_only=self.command == "test")
        elif self.weights:
            self.weights.require_same_tokenizer(data.tokenizer.fingerprint)
            lineage.start_from(data, self.weights, scores_only=self.command == "test")
        else:
            data.go_on_from(None)
        if hasattr(self, "module"):
            self.build_module()

    def require_same_weights(self) -> None:
        if self.weights and self.weights.fingerprint() != self._start_tags["init_from.fingerprint"]:
            raise UserError(
                f"model.init_from ({self.weights.path}) has changed since the run began.\n"
                "Restore it, or start a new run without --ckpt_path."
            )

    def build_module(self) -> LilmModule:
        """On the meta device, and checked against the data and the checkpoint."""
        config, checkpoint = self.config.model.config, self.checkpoint
        if config.vocab_size is None:
            config.vocab_size = self.datamodule.tokenizer.vocab_size
        arguments = self._arguments("model")
        with _blame("model.config"), torch.device("meta"):
            arguments["config"] = LilmConfig(**vars(config))
            module = self.module = LilmModule(**arguments)
        config.n_conv_layers = module.config.n_conv_layers  # layer_types may have decided it.
        if checkpoint:
            require_same_architecture(checkpoint.config, module.config, str(checkpoint.path))
            module.init_from = None
        module.check_fits(self.datamodule)
        with _blame("model.optimizer"):
            self.peak_rate()
        return module

    def peak_rate(self) -> float | None:
        model = self.module.model
        rate: float | None = (
            self.module.make_optimizer(parameter_groups(model)).param_groups[0].get("lr")
        )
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
            "model.config.layer_types": [
                Block.kinds[kind] for kind in self.module.config.layer_kinds
            ],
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
        with _blame("trainer"):
            return Trainer(**trainer_settings.completed(given, callbacks, loggers))


@contextmanager
def _blame(key: str) -> Iterator[None]:
    """Classes refuse impossible settings with a ValueError that names the field."""
    try:
        yield
    except (ValueError, ImportError, MisconfigurationException) as error:
        raise UserError(f"In {key}: {parse_errors.reasons(str(error))}") from error
