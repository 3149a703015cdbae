"""LightningCLI, with layered files, settings from checkpoints, stages and short errors."""

import json
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, get_loader, set_loader
from jsonargparse.typing import PositiveInt
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lilm_lightning.checkpoints.checkpoint import RUNS
from lilm_lightning.checkpoints.saved_mixers import mixer_paths, require_named
from lilm_lightning.config import parse_errors, sizing, trainer_settings
from lilm_lightning.config.command_line import LAYER_TYPES, CommandLine
from lilm_lightning.config.first_weights import FirstWeights
from lilm_lightning.config.limits import local_path
from lilm_lightning.config.merging import given_keys, merge
from lilm_lightning.config.mixer_trust import mixers_of_own, own_mixers
from lilm_lightning.config.resumption import Resumption
from lilm_lightning.config.stages import refuse_overruled, resolve
from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.errors import UserError
from lilm_lightning.model.network import RECONFIGURABLE
from lilm_lightning.redaction import redact, without_redacted
from lilm_lightning.training import LilmModule

_FINDING_KEYS = ("name", "ckpt_path", "trainer.default_root_dir", "upload_checkpoints")


def _load_keeping_text(text: str) -> Any:
    """jsonargparse reads each string as YAML once more, where `---` or `# x` is nothing."""
    value = get_loader("yaml")(text)
    return text if value is None and text.strip() != "null" else value


set_loader("lilm", _load_keeping_text, exceptions=(yaml.YAMLError, ValueError))


class ParsedSettings(LightningCLI):
    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        self.command_line = CommandLine(arguments)
        self.resumption = Resumption(self.command_line)
        #: As a record keeps them, and the whole settings of each.
        self.stages: dict[str, Any] = {}
        self._stage_settings: list[dict[str, Any]] = []
        #: `size` and `tokens_per_parameter`, where given. The settings have what they come to.
        self.sizing: dict[str, float] = {}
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
                "description": "Later config files win over earlier ones, and flags over files. "
                "--mixer CLASS_PATH allows someone else's checkpoint to import that mixer.",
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
            ("name", str | None, None, "Names the run. By default, as the first config file."),
            ("ckpt_path", str | None, None, "A checkpoint, a run, runs:/ID, `last` or OWNER/NAME."),
            (
                "size",
                int | None,
                None,
                "Layers, from which the rest follows. 16 is lilm1-200m.",
            ),
            ("tokens_per_parameter", float | None, None, "The run's length, by the model's size."),
            ("stages", dict[str, Any], {}, "By name, each stage's `steps` and what changes there."),
            ("tags", dict[str, str], {}, "Tags for the MLflow run."),
            ("validate_every", PositiveInt, 500, "Optimizer steps between validations."),
            ("checkpoint_every", PositiveInt, 500, "Optimizer steps between checkpoints."),
            ("keep_checkpoints", PositiveInt, 3, "The newest so many are kept, and the best."),
            ("keep_every", PositiveInt | None, None, "Keep a checkpoint at each multiple of this."),
            ("upload_checkpoints", bool, False, "Send checkpoints to the MLflow run's artifacts."),
            ("hang_timeout", PositiveInt, 600, "Seconds of standstill that end a distributed run."),
            ("sample_prompts", list[str], [], "Prompts to continue at each validation."),
            ("sample_tokens", PositiveInt, 100, "The most tokens to add to each prompt."),
        ):
            parser.add_argument(f"--{flag}", type=kind, default=default, help=text)
        if self.command in ("validate", "test"):
            text = "Score the mean of the last so many checkpoints."
            parser.add_argument("--average", type=PositiveInt, default=1, help=text)
        # Left out, the first follows the tokenizer and the second is filled in by `merge`.
        parser.set_defaults({"model.config.vocab_size": None, "model.optimizer": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        layers, files = self.command_line.layers(), self.command_line.files
        flags = [word for word in self.command_line.other_flags if word[:14] != "--print_config"]
        given, name = given_keys(layers), files[0].stem if files else None
        if given.get("ckpt_path") or "ckpt_path" in self.command_line.flags():
            # The other settings may make sense only over the checkpoint's.
            finding = {key: given[key] for key in _FINDING_KEYS if key in given}
            self.config = self._parse(merge([finding]), flags)
            self.resumption.find(self.command, self.config, self.root, self.config.name or name)
            layers = [*self.resumption.inherited(self.command, self.root), *layers]
        self.config = self._parse_sized(merge(layers), flags)
        self.first_weights = FirstWeights.of(self.config, self.resumption, self.root)
        optimizer = self.config.model.optimizer.class_path
        if below := self.first_weights.defaults(self.command, optimizer):
            self.config = self._parse_sized(merge([below, *layers]), flags)
        self.resumption.adjust(self.command, self.config)
        self._apply_stages(layers)
        self.config.tokens_per_parameter = self.sizing.get(sizing.TOKENS)
        if self.command in ("validate", "test"):
            name = self.first_weights.imported_name() or name
        self.config.name = self.config.name or name or "lilm"
        self._check()
        self._require_named_mixers()
        if flags != self.command_line.other_flags:
            shown = redact(self._dump(self.config))
            if self.config.tokens_per_parameter:  # The length has yet to follow from it.
                shown["trainer"]["max_steps"] = -1
            print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
            raise SystemExit(0)

    def _parse_sized(self, settings: dict[str, Any], flags: Sequence[str]) -> Namespace:
        """With the shape that `size` stands for."""
        if settings.get(sizing.SIZE) is not None:
            model = settings["model"]
            model["config"] = dict.fromkeys(sizing.SHAPE) | model.get("config", {})
        config, named = self._parse(settings, flags), self.command_line.flags()
        shape, trainer = vars(config.model.config), vars(config.trainer)
        sizing.refuse_contradiction(
            named.get(sizing.SIZE),
            {key: value for key, value in shape.items() if f"model.config.{key}" in named},
            named.get(sizing.TOKENS),
            trainer,
        )
        self.sizing = {}
        if config.size is not None:
            self.sizing[sizing.SIZE] = config.size
            for key, value in sizing.shape(config.size, shape).items():
                config.model.config[key] = value
        # A length that is still there is a flag's, which goes over the files.
        if config.tokens_per_parameter is not None and not sizing.length_key(trainer):
            sizing.check_tokens(config.tokens_per_parameter)
            self.sizing[sizing.TOKENS] = config.tokens_per_parameter
        config.size = config.tokens_per_parameter = None
        return config

    def _check(self) -> None:
        name, seed, trainer = self.config.name, self.config.seed_everything, self.config.trainer
        if name in (".", "..") or any(character in name for character in "/\\\0"):
            raise UserError(f"name is {name!r}, but it names a folder. Leave out slashes.")
        if isinstance(seed, bool) or not 0 <= seed < 2**32:
            raise UserError(f"seed_everything is {seed}. Give a number from 0 to {2**32 - 1}.")
        trainer_settings.check(self.settings(), self.command, self.resumption.settings or None)
        can_upload = trainer.logger is not False and trainer.enable_checkpointing is not False
        if self.config.upload_checkpoints and self.command == "fit" and not can_upload:
            raise UserError(
                "upload_checkpoints needs MLflow and checkpoints.\n"
                "Set it to false, or leave trainer.logger and trainer.enable_checkpointing on."
            )

    def _require_named_mixers(self) -> None:
        """Before anything builds the model. Those of a checkpoint may be anyone's."""
        layer_types, named = self.config.model.config.layer_types, set(self.command_line.mixers)
        if not mixer_paths(layer_types):
            return
        for layer in self.command_line.layers():
            named |= mixer_paths(given_keys([layer]).get(LAYER_TYPES))
        earlier = self.resumption
        named.update(own_mixers(earlier.run, earlier.settings, earlier.tags, self.root))
        if not earlier.checkpoint and (weights := self.first_weights.weights()):
            named.update(mixers_of_own(weights.checkpoint, self.root))
        require_named(layer_types, named)

    def _apply_stages(self, layers: list[dict[str, Any]]) -> None:
        """The first stage's settings become the experiment's own."""
        stages, self.config.stages = self.config.stages, {}
        if not stages:
            return

        def parsed(settings: dict[str, Any]) -> dict[str, Any]:
            return self._dump(self._parse(settings))

        self.stages, self._stage_settings = resolve(self._dump(self.config), stages, parsed)
        flags = self.command_line.flags()
        steps = sum(stage["steps"] for stage in self.stages.values())
        refuse_overruled(self.stages, layers, flags, self.config.trainer.as_dict())
        length = {"trainer": {"max_steps": steps, "max_epochs": None}}
        self.config = self._parse(merge([self._stage_settings[0], length]))
        self.config.stages = self.stages
        if self.command in ("validate", "test") and self.resumption.checkpoint:
            # The config changes on the way, and the checkpoint has the one that counts.
            for key in RECONFIGURABLE:
                if f"model.config.{key}" not in flags:
                    self.config.model.config[key] = self.resumption.checkpoint.config[key]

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
        del settings[sizing.SIZE], settings[sizing.TOKENS]
        if settings.get("average") == 1:
            del settings["average"]
        if not self.stages:
            del settings["stages"]
        first = ("name", "seed_everything", "model", "data")
        return {key: settings[key] for key in first} | settings

    def _arguments(self, key: str) -> dict[str, Any]:
        """A section's values, with every class_path in it turned into its object."""
        with blame(key):
            section = Namespace({key: self.config[key]})
            return dict(vars(self.parser.instantiate(section, instantiate_groups=False)[key]))


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Classes refuse impossible settings with a ValueError that names the field."""
    try:
        yield
    except (ValueError, ImportError, MisconfigurationException) as error:
        raise UserError(f"In {key}: {parse_errors.reasons(str(error))}") from error
