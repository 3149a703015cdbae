"""The cost of an experiment as `lightning plan` prints it."""

from lilm_lightning.escaping import printable
from lilm_lightning.plan.charts import text_chart
from lilm_lightning.plan.cost import COMFORTABLE, Cost, StageCost

Rows = list[tuple[str, str]]


def _size(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} seconds"


def _epochs(cost: Cost, epochs: float | None) -> str:
    if epochs is None:
        return "unknown; --prepare counts them"
    return f"{epochs:.3g}" + ("" if cost.epochs_are_exact else ", if it reaches max_tokens")


def _column(values: dict[str, str]) -> Rows:
    width = max(map(len, values.values()))
    return [(key, value.rjust(width)) for key, value in values.items()]


def _shape(cost: Cost) -> Rows:
    shape, kinds = cost.shape, ", ".join(f"{n} {kind}" for kind, n in cost.layers.items())
    heads = f"{shape['n_head']} of width {cost.head_width}, and {shape['kv_heads']} for keys"
    return [
        ("layers", f"{shape['n_layer']}: {kinds}"),
        ("width", f"{shape['n_embd']:,}, and {shape['intermediate_size']:,} in the feed-forward"),
        *([("heads", f"{heads} and values")] if "attention" in cost.layers else []),
    ]


def _batches(stage: StageCost) -> Rows:
    if stage.samples:
        return [
            ("steps", f"{stage.steps:,} of {stage.batch_size:,} prompts"),
            ("a guess", f"that each prompt's answers fill one row of {stage.seq_len:,} tokens"),
        ]
    return [
        ("steps", f"{stage.steps:,} of {stage.batch_size:,} x {stage.seq_len:,} tokens"),
        ("accumulation", f"{stage.accumulation} x {stage.micro_batch_size} sequences a device"),
    ]


def _traffic(cost: Cost, stage: StageCost) -> Rows:
    if not (sent := stage.communication):
        return []
    rows = [
        ("in a machine", sent.device_bytes, "device", cost.speed.link_gbps),
        ("between them", sent.node_bytes, "machine", cost.speed.network_gbps),
    ]
    return [
        (label, f"{_size(size)} a step from each {sender}, at {gbps:,g} Gbit/s")
        for label, size, sender, gbps in rows
        if size
    ]


def _stage(cost: Cost, stage: StageCost) -> Rows:
    rows = [*_batches(stage), ("tokens", f"{stage.tokens:,}")]
    for name, share in stage.mixture.items():
        part = "" if share is None else f"{share:.1%} of the batch; "
        rows.append((name, f"{part}epochs: {_epochs(cost, stage.epochs[name])}"))
    rows += [("memory", _size(stage.memory_bytes["total"])), ("time", _duration(stage.seconds))]
    return rows + _traffic(cost, stage)


def _training(cost: Cost) -> Rows:
    count, kept = len(cost.stages), f"up to {cost.checkpoints_kept:,} are kept"
    if cost.checkpoints_kept_for_good:
        kept += f", {cost.checkpoints_kept_for_good:,} of them for good"
    steps = [("steps", f"{cost.steps:,} in {count} stages")]
    return [
        *(steps if count > 1 else _batches(cost.stages[0])),
        ("tokens", f"{cost.tokens:,}, or {cost.tokens_per_parameter:.3g} per parameter"),
        ("FLOPs", f"{cost.flops:.3e}, or {cost.flops_per_token:,} per token"),
        *((f"{name}'s FLOPs", f"{flops:.3e} more") for name, flops in cost.frozen_flops.items()),
        ("checkpoint", f"{_size(cost.checkpoint_bytes)}; {kept}"),
        ("disk", _size(cost.checkpoint_bytes * cost.checkpoints_kept)),
    ]


def _time(cost: Cost) -> Rows:
    rows = [
        ("tokens/s", f"{cost.tokens / cost.seconds:,.0f}"),
        ("training", _duration(cost.seconds)),
        ("device hours", f"{cost.seconds * cost.layout.world_size / 3600:,.3g}"),
    ]
    if cost.seconds_with_network > 1.01 * cost.seconds:
        rows.append(("with the network", f"at least {_duration(cost.seconds_with_network)}"))
    return rows


def _memory_warning(cost: Cost, stage: StageCost) -> str | None:
    room, needed = cost.speed.memory_bytes, stage.memory_bytes["total"]
    if not room or needed <= COMFORTABLE * room:
        return None
    key = f"stages.{stage.name}.data" if stage.name else "data"
    if rows := stage.advised_micro_batch_size:
        advice = f"It fits with --{key}.micro_batch_size {rows}."
    else:
        advice = (
            "No micro-batch size leaves a margin. Try model.config.activation_checkpointing, "
            f"a shorter {key}.seq_len, or trainer.strategy fsdp on more devices."
        )
    verdict = "barely fits, if at all" if needed <= room else "will not fit"
    return (
        f"{verdict}: it needs {_size(needed)} of the {cost.speed.device}'s {_size(room)}. {advice}"
    )


def _network_warning(cost: Cost, stage: StageCost) -> str | None:
    if not (sent := stage.communication) or not sent.limits:
        return None
    where = "the network" if sent.is_between_nodes else "the links between the devices"
    shards_across = sent.is_between_nodes and cost.layout.strategy == "fsdp"
    return (
        f"is limited by {where}: a step takes at least {sent.slowdown:.1f} times as long. "
        f"It needs {sent.needed_gbps:,.0f} Gbit/s. Or use a larger data.batch_size"
        f"{', trainer.strategy fsdp_hybrid' if shards_across else ''} or fewer devices."
    )


def cost_sheet(cost: Cost) -> str:
    layout, speed, is_staged = cost.layout, cost.speed, len(cost.stages) > 1
    memory = _column({part: _size(size) for part, size in cost.memory_bytes.items()})
    if speed.memory_bytes:
        memory.append(("available", _size(speed.memory_bytes).rjust(len(memory[0][1]))))
    parameters = dict(cost.parameters)
    if cost.trained_parameters != parameters["total"]:
        parameters["trained"] = cost.trained_parameters
    sections = {
        f"Model of size {cost.size}" if cost.size else "Model": _shape(cost),
        "Parameters": _column({part: f"{count:,}" for part, count in parameters.items()}),
        "Training": _training(cost),
        "Epochs": [(name, _epochs(cost, epochs)) for name, epochs in cost.epochs.items()],
        "Packing": [
            (name, packing.in_steps_of(stage.batch_size * (stage.mixture[name] or 0)))
            for stage in cost.stages
            for name, packing in stage.packing.items()
        ],
        "Memory per device" + (", in the stage that needs most" if is_staged else ""): memory,
        f"Time on {layout.world_size} x {speed.device}, at {speed.mfu:.0%} MFU of "
        f"{speed.peak_flops / 1e12:g} TFLOP/s": _time(cost),
        "Traffic": [] if is_staged else _traffic(cost, cost.stages[0]),
        **{
            f"Stage {s.name}, from step {s.first_step:,}": _stage(cost, s)
            for s in (cost.stages if is_staged else ())
        },
        "Export formats": list(cost.exports.items()),
        "Over the steps": text_chart(cost),
    }
    nodes = f" on {layout.nodes} nodes" if layout.nodes > 1 else ""
    strategy = "" if layout.strategy == "single" else f", {layout.strategy}"
    place = f"{layout.world_size} x {layout.accelerator}{nodes}{strategy}, in {layout.precision}"
    lines = [f"{cost.name}: {place}"]
    width = max(len(key) for rows in sections.values() for key, _ in rows)
    for heading, rows in sections.items():
        if rows:
            lines += ["", heading, *(f"  {k:<{width}}  {value}".rstrip() for k, value in rows)]
    for stage in cost.stages:
        subject = f"Stage {stage.name}" if stage.name else "The run"
        for warning in filter(None, (_memory_warning(cost, stage), _network_warning(cost, stage))):
            lines += ["", f"warning: {subject} {warning}"]
        for name, packing in stage.packing.items():
            lines += ["", f"warning: {name}: {packing.losses()}."] * bool(packing.losses())
    return "\n".join(map(printable, lines))
