"""From a request to the data module, the LightningModule and the experiment that they make.

Every command builds them here. Nothing is allocated: the model is on the meta device, and the data
is prepared only when the caller asks for that.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything

from lilm_lightning.callbacks.recorder import RunPlan
from lilm_lightning.callbacks.step_counting import planned_steps
from lilm_lightning.config import sizing
from lilm_lightning.config.parser import blame, instantiate, print_config
from lilm_lightning.config.settings import Settings
from lilm_lightning.config.stage_settings import timeline_stages
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens.tokenizer import requested_size
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim import parameter_groups
from lilm_lightning.runs.code_hashes import code_hashes
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment, Training
from lilm_lightning.start.request import Request, parse_request
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.starting_point import StartingPoint
from lilm_lightning.training.strategies import FSDP2Strategy
from lilm_lightning.training.trainer import build_trainer, silence_announcements
from lilm_lightning.training.trainer_checks import check_trainer

_MODULE_CLASSES = ("optimizer", "schedule", "objective")
_BYTES_OF_A_PROCESS = 2e8
# The values that an optimizer keeps for each weight. One that is not listed may keep none.
_OPTIMIZER_STATES = {"AdamW": 2, "Adam": 2, "Muon": 1, "ScaledMuon": 1}


def read_request(command: str, arguments: list[str] | dict[str, Any]) -> Request:
    """Read a command's flags, or whole settings, and refuse those that the Trainer cannot obey."""
    silence_announcements()
    request = parse_request(command, arguments)
    check_trainer(request.settings, command, request.saved.settings or None)
    if request.line.print_config:
        print_config(request.settings)
        raise SystemExit(0)
    return request


def _starting_point(request: Request) -> StartingPoint:
    source = request.checkpoint or request.weights
    return StartingPoint(source, resumes=request.checkpoint is not None)


def build_data(request: Request) -> LilmDataModule:
    """Build the data module, with the tokenizer and the history of what the request starts from."""
    settings, command = request.settings, request.command
    seed_everything(settings.seed_everything, workers=True)  # The data comes first of all.
    data = LilmDataModule(**settings.data)
    data.seed = settings.seed_everything
    data.only_for(command)
    if settings.stages:
        data.use_stages(timeline_stages(settings))
    scores_only = command == "test" or (command == "validate" and not data.holds_out)
    _starting_point(request).set_up_data(data, scores_only=scores_only)
    return data


def build_module(request: Request, data: LilmDataModule) -> LilmModule:
    """Build the module on the meta device, checked against the data and the saved weights."""
    settings = request.settings
    settle_length(request, data)
    config = _model_config(settings, data)
    parts = {key: instantiate(settings, f"model.{key}") for key in _MODULE_CLASSES}
    with blame("model.config"), torch.device("meta"):
        module = LilmModule(config, compile=settings.model.compile, **parts)
    # A plan is not worth the download of a model.
    is_remote = request.weights is not None and request.weights.kind == "imported"
    reads_weights = not (is_remote and request.command == "plan")
    start = _starting_point(request)
    start._data = data  # `build_data` has set it up.
    module.start_from(start, data, reads_weights=reads_weights)
    peak_lr(module)  # Refuses the optimizer's settings now, and not after the data is prepared.
    return module


def peak_lr(module: LilmModule) -> float | None:
    """The optimizer's `lr`, or None if it sets its own rate."""
    with blame("model.optimizer"):
        optimizer = module.make_optimizer(parameter_groups(module.model))
    lr: float | None = optimizer.param_groups[0].get("lr")
    return lr


def settle_length(request: Request, data: LilmDataModule) -> None:
    """Turn `tokens_per_parameter` into steps in the settings, once."""
    settings, checkpoint = request.settings, request.checkpoint
    if not settings.tokens_per_parameter or request.command in ("validate", "test"):
        return
    parameters = _count_parameters(_model_config(settings, data))
    tokens = Fraction(settings.tokens_per_parameter) * parameters
    stages = data.timeline.stages
    shares = [(s.name, s.end - s.start if s.end else 1, s.tokens_per_step) for s in stages]
    lengths = sizing.steps_for(tokens, shares)
    if settings.stages:
        for stage, steps in zip(settings.stages.values(), lengths, strict=True):
            stage["steps"] = steps
        data.use_stages(timeline_stages(settings))
    elif checkpoint:  # Its steps may have been of another size.
        left = sizing.nearest_steps(tokens - checkpoint.tokens_seen, stages[0].tokens_per_step)
        lengths = [max(checkpoint.step + left, 1)]
    settings.trainer["max_steps"], settings.tokens_per_parameter = sum(lengths), None


def _model_config(settings: Settings, data: LilmDataModule) -> LilmConfig:
    """Build the model's config, and write the values that it works out back into the settings."""
    given, tokenizer = settings.model.config, data.tokenizer
    # The setting leaves out a template's control tokens, so that a chat stage changes nothing
    # before it.
    plain_size = tokenizer.vocab_size - len(tokenizer.added)
    if given["vocab_size"] is None:
        given["vocab_size"] = plain_size
    rows = given["vocab_size"]
    if rows >= plain_size:  # Fewer rows are refused by their own number.
        rows = max(rows, tokenizer.vocab_size)
    with blame("model.config"):
        config = LilmConfig(**given | {"vocab_size": rows})
    given["n_conv_layers"] = config.n_conv_layers  # layer_types may have decided it.
    return config


def _count_parameters(config: LilmConfig) -> int:
    with blame("model.config"), torch.device("meta"):
        return sum(parameter.numel() for parameter in LilmModel(config).parameters())


def check_trainer_anywhere(settings: Settings) -> None:
    """Check every trainer setting but those that need the devices to be on this machine."""
    trainer = settings.trainer | {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    # Lightning warns that a CPU has no float16.
    if trainer["precision"] == "16-mixed" and "fsdp" not in str(trainer["strategy"]).lower():
        trainer["precision"] = None
    build_trainer(replace(settings, trainer=trainer))


def describe_experiment(
    request: Request, data: LilmDataModule, module: LilmModule, stored: Iterable[RunFacts] = ()
) -> Experiment:
    """Describe the settings with the content that they refer to. Prepare the data first.

    `stored` are the facts of other runs that it may be the same as, such as a study's.
    """
    settings, values = request.settings, request.settings.as_dict()
    # A study hands its runs the hashes of their code among their tags.
    known = [request.saved.facts, RunFacts.from_tags(settings.tags), *stored]
    facts = replace(
        _facts_of_first_weights(request),
        parameters=sum(parameter.numel() for parameter in module.model.parameters()),
        flops_per_token=module.model.flops_per_token(data.seq_len),
        size=settings.size,
        tokens_per_parameter=request.tokens_per_parameter,
        code=code_hashes(values, known),
        tokenizer_fingerprint=data.tokenizer.fingerprint,
        fingerprints=data.fingerprints(),
        text_fingerprints=data.text_fingerprints(),
    )
    if settings.stages and "train" in facts.fingerprints:
        facts.stage_mixtures = {s.name: data.prepared.mixture(s) for s in data.timeline.stages}
    if request.command in ("validate", "test"):
        return Experiment(values, facts)
    trainer = settings.trainer
    steps = int(trainer["fast_dev_run"]) or planned_steps(
        trainer["max_steps"], trainer["max_epochs"], data
    )
    return Experiment(values, facts, training=Training(data, module.schedule, steps))


def _facts_of_first_weights(request: Request) -> RunFacts:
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
    starts_again = weights.pinned == saved.settings.get("model", {}).get("init_from")
    if starts_again and saved.facts.init_from_fingerprint:
        if facts.init_from_fingerprint != saved.facts.init_from_fingerprint:
            raise UserError(
                f"model.init_from ({weights}) has changed since the run began.\n"
                "Restore it, or start a new run without --ckpt_path."
            )
        facts.init_from = saved.facts.init_from
    return facts


def plan_new_run(request: Request, facts: RunFacts, trainer: Trainer) -> RunPlan:
    """Plan the record of a new run that has these facts."""
    settings, checkpoint = request.settings, request.checkpoint
    # The record has the precision that was used. A checkpoint leaves it to the next machine.
    recorded = settings.as_dict()
    recorded["trainer"]["precision"] = str(trainer.precision)
    if checkpoint:
        recorded["ckpt_path"] = facts.parent_checkpoint
    own_tags = replace(facts, command=request.command).to_tags()
    return RunPlan(
        root=settings.root,
        name=settings.name,
        settings=recorded,
        facts=RunFacts.from_tags(settings.tags | own_tags),
        checkpoint_settings=settings.as_dict(),
        checkpoint_facts=facts,
        first_step=checkpoint.step if checkpoint else 0,
        use_mlflow=settings.trainer["logger"] is not False,
    )


def require_memory(request: Request, data: LilmDataModule, trainer: Trainer) -> None:
    """Refuse a run that this machine cannot hold, before any text is tokenized.

    The count is the least that any such run needs, so nothing that could fit is refused.
    `lightning plan` estimates what it will really take.
    """
    settings, trains = request.settings, request.command not in ("validate", "test")
    device, ranks_here = trainer.strategy.root_device, trainer.num_devices
    if ranks_here * _BYTES_OF_A_PROCESS > (host := _host_bytes()):
        raise UserError(
            f"trainer.devices is {ranks_here}, and so many processes cannot fit this machine's "
            f"{host / 1e9:,.1f} GB of memory.\nGive fewer."
        )
    if device.type == "cuda":
        room = float(torch.cuda.get_device_properties(device).total_memory)
    else:
        room = min(host / ranks_here, _process_limit())
    where = f"but a device here has {room / 1e9:,.1f} GB"

    # Without the tokenizer, which may take a download or a training.
    given = dict(settings.model.config)
    given["vocab_size"] = given["vocab_size"] or requested_size(settings.data["tokenizer"]) or 1
    with blame("model.config"):
        config = LilmConfig(**given)
    parameters = _count_parameters(config)
    state = _OPTIMIZER_STATES.get(settings.model.optimizer["class_path"].rpartition(".")[2], 0)
    width = 2 if "16-true" in str(trainer.precision) else 4
    shards = trainer.world_size if isinstance(trainer.strategy, FSDP2Strategy) else 1
    weights = parameters * width / shards
    if (needed := weights * (2 + state if trains else 1)) > room:
        raise UserError(
            f"A model of at least {parameters:,} parameters needs {needed / 1e9:,.1f} GB or more, "
            f"{where}.\nMake model.config smaller, or shard it with trainer.strategy fsdp. "
            "`lightning plan` gives its cost on other machines."
        )

    for stage in data.timeline.stages if trains else data.timeline.stages[:1]:
        rows = stage.micro_batches(trainer.world_size)[0] if trains else 1
        tokens = rows * stage.seq_len
        needed = weights + tokens * _least_bytes_per_token(config, str(trainer.precision), trains)
        if needed > room:
            fix = f"Lower {stage.key('data.micro_batch_size')}, which changes no result"
            raise UserError(
                f"A micro-batch of {rows:,} x {stage.seq_len:,} tokens needs at least "
                f"{needed / 1e9:,.1f} GB, {where}.\n"
                f"{fix if rows > 1 else 'Lower ' + stage.key('data.seq_len')}. "
                "`lightning plan` estimates the memory."
            )


def _least_bytes_per_token(config: LilmConfig, precision: str, trains: bool) -> int:
    """Count what even a compiled layer keeps for the backward pass."""
    layer = 3 * config.n_embd
    if config.feed_forward == "swiglu":
        layer += 2 * config.intermediate_size
    if not trains:
        values = layer
    elif config.activation_checkpointing:
        values = config.n_layer * config.n_embd + layer
    else:
        values = config.n_layer * layer
    return values * (2 if "16" in precision else 4)


def _host_bytes() -> float:
    if sys.platform == "win32":
        return float("inf")
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):  # A container's limit, or the word `max`.
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def _process_limit() -> float:
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((n for n in limits if n != resource.RLIM_INFINITY), default=float("inf"))
