"""From a request to the data module, the LightningModule and the experiment that they make.

Every command builds them here. Nothing is allocated: the model is on the meta device, and the data
is prepared only when the caller asks for that.
"""

from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything

from lilm_lightning.callbacks.recorder import RunPlan
from lilm_lightning.callbacks.step_counting import planned_steps
from lilm_lightning.checkpoints import retention
from lilm_lightning.config import sizing
from lilm_lightning.config.arguments import Arguments
from lilm_lightning.config.parser import blame, instantiate, print_config
from lilm_lightning.config.settings import Settings
from lilm_lightning.config.stage_settings import timeline_stages
from lilm_lightning.config.trainer_checks import check_trainer
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.prompt_rows import prompt_rows
from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.objectives.frozen import frozen_of
from lilm_lightning.optim import parameter_groups
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment, Training
from lilm_lightning.runs.recipe import Recipe, named_layers
from lilm_lightning.runs.user_code import code_hashes, user_files
from lilm_lightning.start.request import SCORING, Request, facts_of_first_weights, parse_request
from lilm_lightning.training.module import LilmModule
from lilm_lightning.training.starting_point import StartingPoint
from lilm_lightning.training.trainer import build_trainer, silence_announcements

_MODULE_CLASSES = ("optimizer", "schedule", "objective")


def read_request(command: str, arguments: Arguments) -> Request:
    """Read a command's flags, or whole settings, and refuse those that the Trainer cannot obey."""
    silence_announcements()
    request = parse_request(command, arguments)
    check_trainer(request.settings, command, request.saved.settings or None)
    if request.line.print_config:
        print_config(request.settings)
        raise SystemExit(0)
    return request


def build_data(request: Request) -> LilmDataModule:
    """Build the data module, with the tokenizer and the history of what the request starts from."""
    settings, command = request.settings, request.command
    seed_everything(settings.seed_everything, workers=True)  # The data comes first of all.
    data = LilmDataModule(**settings.data)
    data.seed = settings.seed_everything
    data.only_for(command)
    data.read_as(instantiate(settings, "model.objective").reads)
    if settings.stages:
        data.use_stages(timeline_stages(settings))
    scores_only = command == "test" or (command == "validate" and not data.holds_out)
    start = StartingPoint(request.source, resumes=request.checkpoint is not None)
    start.set_up_data(data, scores_only=scores_only)
    return data


def build_module(request: Request, data: LilmDataModule) -> LilmModule:
    """Build the module on the meta device, checked against the data and the saved weights."""
    settings = request.settings
    settle_length(request, data)
    config = _model_config(settings, data)
    parts = {key: instantiate(settings, f"model.{key}") for key in _MODULE_CLASSES}
    with blame("model.config"), torch.device("meta"):
        module = LilmModule(config, compile=settings.model.compile, **parts)
    if request.command not in SCORING:  # What is scored is the merged model.
        with blame("model"):
            module.model.tune(settings.model.train_only, settings.model.lora)
    # A plan is not worth the download of a model.
    is_remote = request.weights is not None and request.weights.kind == "imported"
    reads_weights = not (is_remote and request.command == "plan")
    resumes, rows = request.checkpoint is not None, settings.model.config["vocab_size"]
    start = StartingPoint(request.source, resumes, data=data, vocab_size=rows)
    module.start_from(start, data, reads_weights=reads_weights)
    if request.command not in SCORING:
        pin_frozen_models(request, module, data)
        module.check_objectives(data)
    peak_lr(module)  # Refuses the optimizer's settings now, and not after the data is prepared.
    return module


def pin_frozen_models(request: Request, module: LilmModule, data: LilmDataModule) -> None:
    """Have the settings name the one file or revision of each teacher."""
    settings = request.settings
    named = [("model.objective", settings.model.objective, module.objective)]
    for stage in data.timeline.stages:
        if spec := settings.stages.get(stage.name, {}).get("model.objective"):
            named.append((stage.key("model.objective"), spec, module.objective_of(stage)))
    for key, spec, objective in named:
        for name, frozen in frozen_of(objective).items():
            if frozen.name is not None:
                frozen.root = settings.root
                request.frozen[f"{key}.{name}"] = frozen.checkpoint
                if request.command == "fit":  # Its own run may train on, and delete the file.
                    retention.pin(frozen.checkpoint.path)
                if name in spec.get("init_args", {}):
                    spec["init_args"][name] = frozen.checkpoint.pinned


def prepare_experiment(
    request: Request, data: LilmDataModule, world_size: int = 1, stored: Iterable[RunFacts] = ()
) -> tuple[LilmModule, Experiment]:
    """Build the module, tokenize the text, and describe the experiment that they make."""
    if request.command not in SCORING:
        data.require_divisible_batches(world_size)
    data.tokenizers.ask_servers()
    module = build_module(request, data)
    # Tokenizing takes long enough for a file to be edited, and what runs is what was imported.
    hashes = _code_hashes(request, stored)
    with blame("evaluate.answers"):  # The classes have been imported by now.
        request.code = user_files(request.settings.as_dict())
    data.prepare(request.command)
    request.chat_template = _template_from_file(request.settings, data)
    return module, describe_experiment(request, data, module, hashes)


def _code_hashes(request: Request, stored: Iterable[RunFacts] = ()) -> dict[str, str]:
    """Hash the user's classes. `stored` are runs that it may be the same as, such as a study's."""
    # A study hands its runs the hashes of their code among their tags.
    known = [request.saved.facts, RunFacts.from_tags(request.settings.tags), *stored]
    return code_hashes(request.settings.as_dict(), known)


def _template_from_file(settings: Settings, data: LilmDataModule) -> str | None:
    path, chat = Path(settings.data["chat_template"] or "").expanduser(), data.tokenizer.chat
    return chat.source if chat and path.suffix.lower() != ".json" and path.is_file() else None


def peak_lr(module: LilmModule) -> float | None:
    """Give the optimizer's `lr`, or None if it sets its own rate."""
    with blame("model.optimizer"):
        optimizer = module.make_optimizer(parameter_groups(module.model))
    lr: float | None = optimizer.param_groups[0].get("lr")
    return lr


def settle_length(request: Request, data: LilmDataModule) -> None:
    """Turn `tokens_per_parameter` into steps in the settings, once."""
    settings, checkpoint = request.settings, request.checkpoint
    if not settings.tokens_per_parameter or request.command in SCORING:
        return
    config = _model_config(settings, data)
    with blame("model.config"), torch.device("meta"):
        parameters = LilmModel(config).count_parameters()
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


def check_trainer_anywhere(settings: Settings) -> None:
    """Check every trainer setting but those that need the devices to be on this machine."""
    trainer = settings.trainer | {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    # Lightning warns that a CPU has no float16.
    if trainer["precision"] == "16-mixed" and "fsdp" not in str(trainer["strategy"]).lower():
        trainer["precision"] = None
    build_trainer(replace(settings, trainer=trainer))


def describe_experiment(
    request: Request, data: LilmDataModule, module: LilmModule, code: dict[str, str] | None = None
) -> Experiment:
    """Describe the settings with the content that they refer to. Prepare the data first.

    `code` has the hashes of the user's classes, if those were taken earlier.
    """
    settings, values = request.settings, request.settings.as_dict()
    facts = replace(
        facts_of_first_weights(request),
        parameters=module.model.count_parameters(),
        flops_per_token=module.model.flops_per_token(data.seq_len),
        size=settings.size,
        tokens_per_parameter=request.tokens_per_parameter,
        code=_code_hashes(request) if code is None else code,
        objective_inputs=_objective_inputs(request, data, module),
        tokenizer_fingerprint=data.tokenizer.fingerprint,
        fingerprints=data.fingerprints(),
        text_fingerprints=data.text_fingerprints(),
    )
    if settings.stages and "train" in facts.fingerprints:
        facts.stage_mixtures = {s.name: data.prepared.mixture(s) for s in data.timeline.stages}
    if request.command in SCORING:
        return Experiment(values, facts)
    trainer = settings.trainer
    steps = int(trainer["fast_dev_run"]) or planned_steps(
        trainer["max_steps"], trainer["max_epochs"], data
    )
    return Experiment(values, facts, training=Training(data, module.schedule, steps))


def _objective_inputs(request: Request, data: LilmDataModule, module: LilmModule) -> dict[str, str]:
    hashes = {key: checkpoint.fingerprint() for key, checkpoint in request.frozen.items()}
    for stage in () if request.command in SCORING else data.timeline.stages:
        if stage.reads == "prompts" and module.objective_of(stage).function_arguments:
            rows = (prompt_rows(data.prepared.train[name], stage.seq_len) for name in stage.train)
            key = stage.key("model.objective") if stage.start else "model.objective"
            hashes[f"{key}.records"] = digest([each.fingerprint for each in rows])
    return hashes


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
        recipe=Recipe.of(named_layers(request.line), request.code, request.chat_template),
        checkpoint_settings=settings.as_dict(),
        checkpoint_facts=facts,
        first_step=checkpoint.step if checkpoint else 0,
        use_mlflow=settings.trainer["logger"] is not False,
    )
