"""What a command asks for: its settings, and the checkpoint or the weights that it starts from.

Settings lie in layers, and a later one wins: the defaults that suit the first weights, the saved
run's settings, the config files, the flags. Reading a request builds no data, model or Trainer.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint, NoCheckpoint
from lilm_lightning.checkpoints.compatibility import config_defaults
from lilm_lightning.checkpoints.finding import branch_point, saved_checkpoint
from lilm_lightning.config.arguments import Arguments, CommandLine
from lilm_lightning.config.layers import given_keys
from lilm_lightning.config.metrics import may_be_logged
from lilm_lightning.config.parser import Lookup, parse, peek
from lilm_lightning.config.settings import Settings, is_under, keys_with
from lilm_lightning.errors import UserError
from lilm_lightning.model.network import RECONFIGURABLE
from lilm_lightning.runs import trust
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.start import inheritance

#: The commands that score weights, and train nothing.
SCORING = ("validate", "test")
_USUAL_SEQ_LEN = 2048
# AdamW's own default is for new weights, and would undo much of a model's training.
_FINE_TUNING_LR = 5e-5
_TWO_SOURCES = "model.init_from and --ckpt_path both give weights. Drop one."


@dataclass
class SavedRun:
    """The record that --ckpt_path leads to. It is empty if there is none."""

    #: None for a checkpoint outside a run folder.
    folder: RunFolder | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    facts: RunFacts = field(default_factory=RunFacts)
    #: Whether the user named one checkpoint, where naming a run leaves the choice to us.
    is_named_file: bool = False
    #: Whether the run ended before its first save, and so starts again from where it began.
    restarts: bool = False


@dataclass
class Request:
    """A command with its settings. It has a `checkpoint`, or `weights`, or neither."""

    command: str
    line: CommandLine
    settings: Settings
    saved: SavedRun
    #: What it resumes from, with the optimizer and the step.
    checkpoint: Checkpoint | None
    #: What it takes its first weights from, if it does not resume.
    weights: Checkpoint | None
    #: The name of the first weights, as the user typed it.
    init_from: str | None = None
    #: As it was given. `settings` loses it once it has been turned into steps.
    tokens_per_parameter: float | None = None
    #: The user's own files, read before the text is tokenized.
    code: dict[str, bytes] = field(default_factory=dict)
    #: The text of the chat template, if it is from a Jinja file.
    chat_template: str | None = None
    #: By the key that names it, each model that an objective reads, such as a teacher.
    frozen: dict[str, Checkpoint] = field(default_factory=dict)
    #: What to tell the user before the first step.
    notes: list[str] = field(default_factory=list)

    @property
    def source(self) -> Checkpoint | None:
        """Whichever of `checkpoint` and `weights` it has."""
        return self.checkpoint or self.weights

    def rewind(self, checkpoint: Checkpoint | None, skip_batches: int) -> None:
        """Resume from an earlier checkpoint instead, or from step 0 if it is None."""
        self.checkpoint, root = checkpoint, self.settings.root
        self.weights = None if checkpoint else _find_weights(self.init_from, self.saved, root)
        self.settings.data["skip_batches"] = skip_batches
        _pin_init_from(self)


def parse_request(command: str, arguments: Arguments) -> Request:
    """Read a command's flags, or whole settings, and find what it starts from."""
    if isinstance(arguments, dict):
        line = CommandLine([])
        line.file_layers.append(arguments)
    else:
        line = arguments if isinstance(arguments, CommandLine) else CommandLine(arguments)
    asked = peek(line.layers)
    saved, found = _follow_ckpt_path(command, asked, line)
    inherited, notes = _inherited_settings(command, line, saved, found)
    layers = [inherited, *line.layers]

    lookup = peek(layers)
    checkpoint, weights, init_from = _choose_weights(found, asked.ckpt_path, lookup, saved)

    name = line.default_name
    if command in SCORING and weights and (weights.kind == "imported" or (found and not name)):
        name = weights.settings["name"]
    defaults = _defaults_for_weights(command, saved, checkpoint, weights, lookup.optimizer)
    source = checkpoint or weights
    if command in SCORING and source and source.settings.get("trainer", {}).get("logger") is False:
        defaults["trainer.logger"] = False  # Its scores stay out of MLflow, as the run did.
    settings = parse([defaults, *layers], flags=line.flags, default_name=name)
    request = Request(command, line, settings, saved, checkpoint, weights, init_from, notes=notes)
    request.tokens_per_parameter = settings.tokens_per_parameter

    _skip_batches_once(request)
    if command == "fit":
        _keep_retention(request)
        _keep_ranking(request)
    if command in SCORING and checkpoint and settings.stages:
        # Stages change the config on the way, and the checkpoint has the one that counts.
        for key in RECONFIGURABLE:
            if f"model.config.{key}" not in line.flags:
                settings.model.config[key] = checkpoint.config[key]
    if command not in SCORING and settings.average > 1:
        raise UserError(f"--average is for validate and test, not for {command}.")
    _require_trusted_layers(request)
    if not line.print_config:  # That shows the name as it was typed.
        _pin_init_from(request)
    return request


def _follow_ckpt_path(
    command: str, asked: Lookup, line: CommandLine
) -> tuple[SavedRun, Checkpoint | None]:
    """Find the record and the checkpoint that --ckpt_path leads to."""
    if not asked.ckpt_path:
        return SavedRun(), None
    name = asked.name or line.default_name
    fetches = asked.upload_checkpoints or not line.file_layers
    try:
        found = Checkpoint.find(asked.ckpt_path, asked.root, name, fetches, command == "fit")
    except NoCheckpoint as missing:
        if command in SCORING:
            raise
        if missing.run:
            return _restart_of(missing.run)
        if command == "inspect" or not name:
            raise
        return SavedRun(), None  # `last` starts the first run of a name.
    if found.kind == "run":
        is_file = Path(asked.ckpt_path).expanduser().is_file()
        return SavedRun(found.run, found.settings, found.facts, is_named_file=is_file), found
    if command == "inspect":
        raise UserError(f"{found} was not trained here, so it has no steps to inspect.")
    return SavedRun(), found


def _restart_of(run: RunFolder) -> tuple[SavedRun, Checkpoint | None]:
    """Give the record of a run that never saved, and the checkpoint that it branched from."""
    saved = SavedRun(run, run.settings(), run.facts(), restarts=True)
    if not (parent := saved.settings.pop("ckpt_path", None)):
        return saved, None
    point = branch_point(run, fetches=True)
    return saved, Checkpoint.read(saved_checkpoint(*point) if point else Path(parent))


def _inherited_settings(
    command: str, line: CommandLine, saved: SavedRun, checkpoint: Checkpoint | None
) -> tuple[dict[str, Any], list[str]]:
    """Give the layer that the saved run puts under the user's, and notes on what it leaves out."""
    if not saved.settings:
        return {}, []
    is_own = trust.is_own(saved.folder, saved.settings, saved.facts)
    if command in SCORING and checkpoint:
        return inheritance.to_score(saved.settings, checkpoint.config, is_own=is_own), []
    if command == "inspect":
        return inheritance.to_inspect(saved.settings, is_own=is_own), []
    if _is_whole_experiment(line.file_layers):  # So that a deleted line means the default.
        return {}, []
    given = given_keys(line.layers)
    layer, notes = inheritance.to_train(saved.settings, given, is_own=is_own, named=line.mixers)
    if saved.folder and saved.folder.facts().study:  # Only the study writes in its folder.
        layer["trainer"].pop("default_root_dir", None)
    return layer, notes


def _is_whole_experiment(files: list[dict[str, Any]]) -> bool:
    """Whether config files give both a model and text to train it on."""
    keys = given_keys(files)
    has_model = any(key == "size" or key.startswith("model.config.") for key in keys)
    has_data = any(key.startswith("data.") for key in keys)
    outside_stages = (key.split(".", 2)[-1] if key.startswith("stages.") else key for key in keys)
    return has_model and has_data and any(is_under(key, ["data.train"]) for key in outside_stages)


def _choose_weights(
    found: Checkpoint | None, ckpt_path: str | None, lookup: Lookup, saved: SavedRun
) -> tuple[Checkpoint | None, Checkpoint | None, str | None]:
    """Give the checkpoint to resume, the first weights, and their name as the user typed it."""
    init_from = lookup.init_from
    if found and found.kind != "run":  # It has no run to resume, so it counts as init_from.
        if init_from not in (None, ckpt_path, found.pinned):
            raise UserError(_TWO_SOURCES)
        return None, found, ckpt_path
    if not init_from and saved.facts.imported_model_type:
        init_from = saved.facts.init_from  # --ckpt_path named the model, and now names the run.
    if found:
        return found, None, init_from
    return None, _find_weights(init_from, saved, lookup.root), init_from


def _find_weights(init_from: str | None, saved: SavedRun, root: Path) -> Checkpoint | None:
    if not init_from:
        return None
    if init_from == saved.facts.init_from:
        # A run that starts again takes the file that it took, and not its parent's newest.
        pinned = saved.settings["model"]["init_from"]
        if not pinned.endswith(".ckpt") or Path(pinned).exists():  # It may be on a lost machine.
            init_from = pinned
    return Checkpoint.find(init_from, root, for_init=True)


def _pin_init_from(request: Request) -> None:
    """Set `model.init_from` to the one file or revision that the run begins or began with."""
    model, checkpoint = request.settings.model, request.checkpoint
    if checkpoint is None:
        model.init_from = request.weights.pinned if request.weights else None
        return
    began_with = checkpoint.settings["model"].get("init_from")
    its_names = (began_with, checkpoint.facts.init_from, request.saved.facts.init_from)
    if request.init_from and request.init_from not in its_names:
        raise UserError(_TWO_SOURCES)
    model.init_from = began_with if request.command == "fit" else None


def facts_of_first_weights(request: Request) -> RunFacts:
    """Say which weights the run, or its first ancestor, began with."""
    saved, weights = request.saved, request.weights
    if request.checkpoint:
        return RunFacts(
            init_from=saved.facts.init_from,
            init_from_fingerprint=saved.facts.init_from_fingerprint,
            imported_model_type=saved.facts.imported_model_type,
        )
    if weights is None:
        return RunFacts()
    facts = RunFacts(
        init_from=request.init_from,
        init_from_fingerprint=weights.fingerprint(),
        imported_model_type=weights.imported_type,
    )
    is_same_file = weights.pinned == saved.settings.get("model", {}).get("init_from")
    starts_again = is_same_file or request.init_from == saved.facts.init_from
    if starts_again and saved.facts.init_from_fingerprint:
        if facts.init_from_fingerprint != saved.facts.init_from_fingerprint:
            raise UserError(
                f"model.init_from ({weights}) has changed since the run began.\n"
                "Restore it, or start a new run without --ckpt_path."
            )
        facts.init_from = saved.facts.init_from
    return facts


def _defaults_for_weights(
    command: str,
    saved: SavedRun,
    checkpoint: Checkpoint | None,
    weights: Checkpoint | None,
    optimizer: str,
) -> dict[str, Any]:
    """Give the lowest layer of settings: what a run takes over from its first weights."""
    if checkpoint and saved.settings["model"].get("init_from"):
        # The run may have outlived its first weights, so its own record stands in for them.
        source, config = checkpoint, saved.settings["model"]["config"]
    elif weights and weights.config:
        source, config = weights, weights.config
    else:
        return {}
    layer: dict[str, Any] = {"model.config": config_defaults(config)}
    if source.tokenizer_setting:
        layer["data.tokenizer"] = source.tokenizer_setting
    if command in SCORING and weights and weights.seq_len:
        layer["data.seq_len"] = weights.seq_len  # They have learned nothing of longer sequences.
    if source.imported_type:
        # Such models are trained without dropout, and for a length that their config states.
        longest = config["max_seq_len"]
        layer["model.config"].update(attn_dropout_p=0.0, resid_dropout_p=0.0, max_seq_len=longest)
        usual = min(longest, _USUAL_SEQ_LEN)
        layer["data.seq_len"] = checkpoint.settings["data"]["seq_len"] if checkpoint else usual
        if command == "test" and source.kind != "run":
            layer["data.micro_batch_size"] = 1  # Nobody has chosen one that fits this model.
        if optimizer.endswith(".AdamW"):
            layer["model.optimizer.lr"] = _FINE_TUNING_LR
    if command in SCORING and source.kind == "export":  # As `export` measured it.
        layer |= {f"data.{key}": value for key, value in source.settings["data"].items()}
        layer["trainer.precision"] = "32-true"
    return layer


def _skip_batches_once(request: Request) -> None:
    """Obey `data.skip_batches` once, although the flag or the YAML stays for later resumes."""
    data, saved = request.settings.data, request.saved
    is_given = "data.skip_batches" in given_keys(request.line.layers)
    if saved.restarts and not is_given:
        data["skip_batches"] = saved.settings["data"].get("skip_batches", 0)
    if not (skip := data["skip_batches"]):
        return
    if not request.checkpoint:
        raise UserError("data.skip_batches needs a checkpoint.\nGive --ckpt_path.")
    is_new = saved.is_named_file or skip != saved.facts.skipped_batches
    if saved.restarts or (is_given and is_new):
        saved.facts = replace(saved.facts, skipped_batches=skip)
    else:
        data["skip_batches"] = 0


def _keep_retention(request: Request) -> None:
    """Keep and upload as many checkpoints as the run did, unless the user now says otherwise.

    They say so with a flag, or with a value in a file that none of the run's files has had. Any
    other value may be a default or an old file's, and obeying it would delete checkpoints.
    """
    settings, run = request.settings, request.saved.folder
    if run is None:
        return
    record = _stored_retention(run)
    in_files = given_keys(request.line.file_layers)
    for key in keys_with("retention"):
        before, seen = record.get(key, (request.saved.settings.get(key), []))
        now, old_values = getattr(settings, key), [None, *seen, run.settings().get(key)]
        is_edited = key in record and in_files.get(key) not in old_values
        if not before or is_edited or key in request.line.flags:
            continue
        keeps_fewer = now != before if key == "keep_every" else now < before
        if keeps_fewer:
            setattr(settings, key, before)
            request.notes.append(f"{key} stays {before}, as the run had it. --{key} changes it.")


def _keep_ranking(request: Request) -> None:
    """Go on with the run's `keep_best`, unless the user names one or it is no longer scored."""
    settings, before = request.settings, request.saved.settings.get("keep_best")
    is_given = settings.keep_best or "keep_best" in given_keys(request.line.layers)
    if isinstance(before, str) and not is_given and may_be_logged(settings, before):
        settings.keep_best = before
        request.notes.append(
            f"keep_best stays {before}, as the run had it. --keep_best changes it."
        )


def retention_record(request: Request) -> dict[str, Any]:
    """Give each retention setting's value, and all the values that the run's files have had."""
    run, record = request.saved.folder, {}
    earlier = _stored_retention(run) if run else {}
    for key in keys_with("retention"):
        _, seen = earlier.get(key, (None, []))
        in_files = [layer[key] for layer in request.line.file_layers if layer.get(key) is not None]
        record[key] = [getattr(request.settings, key), list(dict.fromkeys([*seen, *in_files]))]
    return record


def _stored_retention(run: RunFolder) -> dict[str, tuple[Any, list[Any]]]:
    """Read a run's `retention_record`. Earlier releases stored the files' values by file."""
    return {
        key: (value, list(seen.values()) if isinstance(seen, dict) else seen)
        for key, (value, seen) in run.facts().retention.items()
    }


def _require_trusted_layers(request: Request) -> None:
    """Refuse a layer's class that only someone else's checkpoint names, before it is imported."""
    config, saved, weights = request.settings.model.config, request.saved, request.weights
    if not trust.layer_classes(config):
        return
    trusted = set(request.line.mixers)
    for layer in request.line.layers:
        given = given_keys([layer]).items()
        trusted |= trust.layer_classes({k.removeprefix("model.config."): v for k, v in given})
    trusted |= trust.own_layer_classes(saved.folder, saved.settings, saved.facts)
    if weights:
        trusted |= trust.own_layer_classes(weights.run, weights.settings, weights.facts)
    trust.require_trusted(config, trusted)
