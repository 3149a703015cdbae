"""The cost of an experiment as `lightning plan` prints it."""

from lilm_lightning.plan.cost import Cost


def _size(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} seconds"


def _epochs(cost: Cost) -> dict[str, str]:
    remark = "" if cost.epochs_are_exact else ", if it reaches max_tokens"
    return {
        name: "unknown; --prepare counts them" if epochs is None else f"{epochs:.3g}{remark}"
        for name, epochs in cost.epochs.items()
    }


def _column(values: dict[str, str]) -> dict[str, str]:
    width = max(map(len, values.values()))
    return {key: value.rjust(width) for key, value in values.items()}


def cost_sheet(cost: Cost) -> str:
    layout, speed = cost.layout, cost.speed
    nodes = f" on {layout.nodes} nodes" if layout.nodes > 1 else ""
    strategy = "" if layout.strategy == "single" else f", {layout.strategy}"
    kept = cost.checkpoints_kept
    sections = {
        "Parameters": _column({part: f"{count:,}" for part, count in cost.parameters.items()}),
        "Training": {
            "steps": f"{cost.steps:,} of {cost.batch_size:,} x {cost.seq_len:,} tokens",
            "accumulation": f"{cost.accumulation} x {cost.micro_batch_size} sequences a device",
            "tokens": f"{cost.tokens:,}, or {cost.tokens_per_parameter:.3g} per parameter",
            "FLOPs": f"{cost.flops:.3e}, or {cost.flops_per_token:,} per token",
            "checkpoint": f"{_size(cost.checkpoint_bytes)}; up to {kept} are kept",
        },
        "Epochs": _epochs(cost),
        "Memory per device": _column({k: _size(size) for k, size in cost.memory_bytes.items()}),
        f"Time on {layout.world_size} x {speed.device}, at {speed.mfu:.0%} MFU of "
        f"{speed.peak_flops / 1e12:g} TFLOP/s": {
            "tokens/s": f"{cost.tokens / cost.seconds:,.0f}",
            "training": _duration(cost.seconds),
            "device hours": f"{cost.seconds * layout.world_size / 3600:,.3g}",
        },
    }
    place = f"{layout.world_size} x {layout.accelerator}{nodes}{strategy}, in {layout.precision}"
    lines = [f"{cost.name}: {place}"]
    width = max(len(key) for section in sections.values() for key in section)
    for heading, section in sections.items():
        if section:
            lines += ["", heading, *(f"  {k:<{width}}  {value}" for k, value in section.items())]
    return "\n".join(lines)
