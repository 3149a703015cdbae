"""The learning rate and the mixture over the steps, for a terminal and as an image."""

import io
from bisect import bisect_left

from lilm_lightning.plan.cost import Cost, StageCost

_COLUMNS, _ROWS = 64, 4
_BARS = " ▁▂▃▄▅▆▇█"


def _sources(cost: Cost) -> list[str]:
    return list(dict.fromkeys(name for stage in cost.stages for name in stage.mixture))


def _bar(height: float) -> str:
    """The block character for a height from 0 to 1. Anything above 0 shows."""
    return _BARS[min(max(round(8 * height), height > 0), 8)]


def text_chart(cost: Cost) -> list[tuple[str, str]]:
    """Rows of a label and a line, with the steps from left to right."""
    steps = [1 + column * (cost.steps - 1) // (_COLUMNS - 1) for column in range(_COLUMNS)]
    known = list(cost.rates)
    rates = [cost.rates[known[bisect_left(known, step)]] for step in steps]
    peak = max(cost.rates.values())
    rows = [
        (
            f"rate {peak:.3g}" if row == _ROWS - 1 else "" if row else "rate 0",
            "".join(_bar(max(_ROWS * rate / (peak or 1) - row, 0)) for rate in rates),
        )
        for row in reversed(range(_ROWS))
    ]
    stages = [[s for s in cost.stages if s.first_step <= step][-1] for step in steps]
    if len(sources := _sources(cost)) > 1:
        for name in sources:
            shares = [stage.mixture.get(name, 0.0) for stage in stages]
            rows.append((name, "".join("?" if share is None else _bar(share) for share in shares)))
    if len(cost.stages) > 1:
        widths = {stage.name: sum(other is stage for other in stages) for stage in cost.stages}
        rows.append(("stage", "".join(f"|{name}".ljust(n)[:n] for name, n in widths.items())))
    return [*rows, ("step", "1" + f"{cost.steps:,}".rjust(_COLUMNS - 1))]


def image(cost: Cost, image_format: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 5), layout="constrained")
    rate, mixture = figure.subplots(2, 1, sharex=True)
    rate.plot(list(cost.rates), list(cost.rates.values()), color="black")
    rate.set(ylabel="learning rate", ylim=(0, None), xlim=(0, cost.steps))
    edges = [*(stage.first_step - 1 for stage in cost.stages), cost.steps]
    below, sources, areas = [0.0] * len(cost.stages), _sources(cost), []
    for name in sources:
        above = [y + (s.mixture.get(name) or 0) for y, s in zip(below, cost.stages, strict=True)]
        areas.append(mixture.stairs(above, edges, baseline=below, fill=True))
        below = above
    mixture.set(xlabel="step", ylabel="share of the batch", ylim=(0, 1))
    mixture.yaxis.set_major_formatter(PercentFormatter(1))
    for stage in cost.stages:
        if stage.name:
            rate.axvline(stage.first_step - 1, color="grey", linewidth=0.5)
        if None in stage.mixture.values():
            mixture.text(_middle(stage), 0.5, "unknown\nwithout\n--prepare", ha="center")
    rate.secondary_xaxis("top").set_ticks(
        list(map(_middle, cost.stages)), [stage.name for stage in cost.stages]
    )
    figure.legend(areas, sources, loc="outside lower center", ncols=4, frameon=False)
    file = io.BytesIO()
    # By this mark, a corpus folder that holds the image knows to skip it.
    mark = {"Software" if image_format == "png" else "Creator": "lilm-lightning plan"}
    figure.savefig(file, format=image_format, metadata=mark, dpi=110)
    return file.getvalue()


def _middle(stage: StageCost) -> float:
    return stage.first_step - 1 + stage.steps / 2
