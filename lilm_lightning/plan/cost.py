"""What an experiment will cost, worked out without its devices and without allocating it."""

import json
import math
from collections import Counter
from dataclasses import dataclass

from lilm_lightning.callbacks.step_counting import planned_steps
from lilm_lightning.config import sizing
from lilm_lightning.config.metrics import objectives_of
from lilm_lightning.config.settings import Settings
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.conversation_rows import Packing
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, requested_size
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.model.lora import is_adapter
from lilm_lightning.objectives import Objective
from lilm_lightning.objectives.frozen import forward_flops, frozen_of
from lilm_lightning.plan import epochs
from lilm_lightning.plan.devices import Assumptions, Layout, Speed, layout_of, speed_of
from lilm_lightning.plan.memory import Memory
from lilm_lightning.plan.traffic import Communication, communication, step_traffic
from lilm_lightning.release.export.stock.outlook import export_outlook
from lilm_lightning.start.request import Request
from lilm_lightning.training import LilmModule
from lilm_lightning.training.build import build_data, build_module, check_trainer_anywhere, peak_lr

#: The share of a device's memory that leaves room for the error of the estimate.
COMFORTABLE = 0.8
_RATE_POINTS = 600
# Its name, its entry in the archive, and padding.
_BYTES_AROUND_A_TENSOR = 300


@dataclass
class StageCost:
    """The figures of one stage. A run without stages has one."""

    #: Empty in a run without stages.
    name: str
    first_step: int
    steps: int
    batch_size: int
    seq_len: int
    micro_batch_size: int
    accumulation: int
    tokens: int
    flops: int
    #: Of each model that its objective reads, such as a teacher. `flops` leaves them out.
    frozen_flops: dict[str, int]
    #: Whether the model writes its own answers. Its figures then take a row for each prompt.
    samples: bool
    mixture: dict[str, float | None]
    epochs: dict[str, float | None]
    #: How its conversations fill the rows, once they are prepared.
    packing: dict[str, Packing]
    memory_bytes: dict[str, int]
    #: Whether it fits with a margin for error. None where the device's memory is not known.
    fits: bool | None
    #: Where it does not fit, or barely does, a micro_batch_size that would.
    advised_micro_batch_size: int | None
    seconds: float
    communication: Communication | None


@dataclass
class Cost:
    """A plan's figures. The batch is the first stage's, and the memory the hungriest stage's."""

    name: str
    layout: Layout
    #: The `size` setting, if it was given.
    size: int | None
    #: The fields of model.config that a size stands for.
    shape: dict[str, int]
    layers: dict[str, int]
    head_width: int
    #: Of the model that checkpoints hold, in which any adapters are merged.
    parameters: dict[str, int]
    #: With the adapters, and without what is frozen.
    trained_parameters: int
    steps: int
    batch_size: int
    seq_len: int
    micro_batch_size: int
    accumulation: int
    tokens: int
    tokens_per_parameter: float
    flops_per_token: int
    flops: int
    frozen_flops: dict[str, int]
    epochs: dict[str, float | None]
    #: Whether `epochs` comes from the prepared data, or only from each source's max_tokens.
    epochs_are_exact: bool
    checkpoint_bytes: int
    checkpoints_kept: int
    checkpoints_kept_for_good: int
    memory_bytes: dict[str, int]
    speed: Speed
    #: The time of the computation alone.
    seconds: float
    seconds_with_network: float
    stages: list[StageCost]
    #: The learning rate at enough steps to draw it.
    rates: dict[int, float]
    #: For each `--format` of `lightning export`, whether it will take the model.
    exports: dict[str, str]


def estimate(request: Request, assumed: Assumptions, *, prepare: bool = False) -> Cost:
    """Cost a request. With `prepare`, its data is tokenized however large or far away it is."""
    settings, trainer, data = request.settings, request.settings.trainer, build_data(request)
    check_trainer_anywhere(settings)
    layout = layout_of(trainer, assumed)
    speed = speed_of(layout, assumed)
    data.require_divisible_batches(layout.world_size)
    opens_data = prepare or epochs.is_quick_to_prepare(data)
    if (trainer["max_epochs"] or 0) > 0 and not opens_data:
        raise UserError("trainer.max_epochs needs the size of the data.\nAdd --prepare.")
    knows_tokenizer = True
    if not opens_data and not request.checkpoint:
        knows_tokenizer = _spare_the_tokenizer(settings, data)
    module = build_module(request, data)
    if opens_data:
        data.prepare("fit")
    steps = planned_steps(trainer["max_steps"], trainer["max_epochs"], data)
    saves = trainer["enable_checkpointing"] is not False
    isolates = data.isolate_documents
    isolating = [
        stage.name
        for stage in data.timeline.stages
        if isolates
        or stage.reads != "tokens"
        or (isolates is None and opens_data and data.prepared.packings(stage))
    ]
    objectives = [module.objective_of(stage) for stage in data.timeline.stages]
    memory = Memory(module, layout, saves=saves, isolating=isolating, objectives=objectives)
    stages = [
        _stage_cost(data, module, stage, stage.end or steps, memory, layout, speed, opens_data)
        for stage in data.timeline.stages
    ]
    first, parameters = stages[0], parameters_by_part(module.model)
    tokens, flops = sum(s.tokens for s in stages), sum(s.flops for s in stages)
    # A weight that trains has about three more in the optimizer.
    tensors = sum(4 if weight.requires_grad else 1 for weight in module.parameters())
    records = data.tokenizer.state(), data.history_at(steps).state() if opens_data else None
    milestones = data.timeline.milestones(module.schedule, steps)
    kept, for_good = _checkpoints_kept(settings, steps, milestones) if saves else (0, 0)
    drawn = {*range(1, steps, -(-steps // _RATE_POINTS)), steps, *milestones}
    drawn |= {stage.first_step for stage in stages}
    peak = peak_lr(module) or 1.0
    return Cost(
        name=settings.name,
        layout=layout,
        size=settings.size,
        shape={key: getattr(module.config, key) for key in sizing.SHAPE},
        layers=dict(Counter(module.config.layer_kinds)),
        head_width=module.config.head_dim,
        parameters=parameters,
        trained_parameters=module.model.count_trained(),
        steps=steps,
        batch_size=first.batch_size,
        seq_len=first.seq_len,
        micro_batch_size=first.micro_batch_size,
        accumulation=first.accumulation,
        tokens=tokens,
        tokens_per_parameter=tokens / parameters["total"],
        flops_per_token=flops // tokens,
        flops=flops,
        frozen_flops=dict(sum((Counter(stage.frozen_flops) for stage in stages), Counter[str]())),
        epochs=dict(data.epochs_per_source(steps)) if opens_data else _summed_epochs(stages),
        epochs_are_exact=opens_data,
        checkpoint_bytes=memory.saved_bytes
        + _BYTES_AROUND_A_TENSOR * tensors
        + len(json.dumps(records, default=str)),
        checkpoints_kept=kept,
        checkpoints_kept_for_good=for_good,
        memory_bytes=max((s.memory_bytes for s in stages), key=lambda parts: parts["total"]),
        speed=speed,
        seconds=sum(stage.seconds for stage in stages),
        seconds_with_network=sum(
            s.seconds * (s.communication.slowdown if s.communication else 1) for s in stages
        ),
        stages=stages,
        rates={n: peak * data.timeline.lr_factor(n, module.schedule, steps) for n in sorted(drawn)},
        exports=export_outlook(module.model.config, data.tokenizer if knows_tokenizer else None),
    )


def _stage_cost(
    data: LilmDataModule,
    module: LilmModule,
    stage: Stage,
    end: int,
    memory: Memory,
    layout: Layout,
    speed: Speed,
    opens_data: bool,
) -> StageCost:
    rows, steps = stage.micro_batches(layout.world_size), end - stage.start
    tokens, model = steps * stage.tokens_per_step, module.model
    flops = tokens * model.flops_per_token(stage.seq_len)
    frozen_flops = {
        name: tokens * forward_flops(frozen.empty(module.config), stage.seq_len)
        for name, frozen in frozen_of(module.objective_of(stage)).items()
    }
    seconds = (flops + sum(frozen_flops.values())) / (
        speed.peak_flops * speed.mfu * layout.world_size
    )
    read = epochs.epochs_from_caps(stage, tokens)
    if opens_data:
        exact = data.epochs_per_source(end, stage.start)
        read = {name: exact[name] for name in stage.train}
    parts, room, advised = memory.by_part(stage), speed.memory_bytes, None
    if room and parts["total"] > COMFORTABLE * room:
        advised = memory.largest_micro_batch(stage, COMFORTABLE * room)
    traffic = step_traffic(model, layout, len(rows), memory.muon_bytes)
    return StageCost(
        name=stage.name,
        first_step=stage.start + 1,
        steps=steps,
        batch_size=stage.batch_size,
        seq_len=stage.seq_len,
        micro_batch_size=rows[0],
        accumulation=len(rows),
        tokens=tokens,
        flops=flops,
        frozen_flops=frozen_flops,
        samples=stage.reads == "prompts",
        mixture=epochs.shares(stage, data if opens_data else None),
        epochs=read,
        packing=data.prepared.packings(stage) if opens_data else {},
        memory_bytes=parts,
        fits=parts["total"] <= COMFORTABLE * room if room else None,
        advised_micro_batch_size=advised,
        seconds=seconds,
        communication=communication(traffic, layout, speed, seconds / steps, len(rows)),
    )


def _summed_epochs(stages: list[StageCost]) -> dict[str, float | None]:
    total: dict[str, float | None] = {}
    for name, more in (entry for stage in stages for entry in stage.epochs.items()):
        before = total.get(name, 0.0)
        total[name] = None if before is None or more is None else before + more
    return total


def _checkpoints_kept(settings: Settings, steps: int, milestones: list[int]) -> tuple[int, int]:
    """The most checkpoints on the disk between saves, and how many of them stay for good."""
    every, keep_every = settings.checkpoint_every, settings.keep_every or steps + 1
    for_good = steps // keep_every + sum(step % keep_every > 0 for step in milestones)
    others = steps // every - steps // math.lcm(every, keep_every)
    others -= sum(step % every == 0 and step % keep_every > 0 for step in milestones)
    ends_for_good = steps in milestones or steps % keep_every == 0
    others += not ends_for_good and steps % every > 0
    # The newest, and the best.
    return for_good + min(others, settings.keep_checkpoints + 1 - ends_for_good), for_good


def parameters_by_part(model: LilmModel) -> dict[str, int]:
    outer = {"embed_tokens": "embedding", "lm_head": "head", "final_norm": "norms"}
    outer["lookups"] = "lookups"
    inner = {"mlp": "feed-forward", "norm1": "norms", "norm2": "norms"}
    parts, kinds = Counter[str](), model.config.layer_kinds
    for name, parameter in model.named_parameters():
        top, index, *rest = name.split(".")
        if not is_adapter(name):
            parts[outer.get(top) or inner.get(rest[0]) or kinds[int(index)]] += parameter.numel()
    return dict(parts.most_common()) | {"total": parts.total()}


def _spare_the_tokenizer(settings: Settings, data: LilmDataModule) -> bool:
    """Use bytes in place of a tokenizer of known size, so that it is neither fetched nor trained.

    Returns whether the tokenizer in use exports as the real one does.
    """
    config, name = settings.model.config, settings.data["tokenizer"]
    config["vocab_size"] = config["vocab_size"] or requested_size(name)
    # An objective may check the tokenizer, as against a teacher's.
    has_check = any(kind.check is not Objective.check for kind in objectives_of(settings))
    if config["vocab_size"] and not (settings.model.init_from or has_check):
        data.use_tokenizer(ByteTokenizer())
        return name == "bytes" or requested_size(name) is not None
    return True
