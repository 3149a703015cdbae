"""What a study will cost, as `sweep --check` prints it."""

from collections.abc import Sequence

from lilm_lightning.studies.sweep.study import Study
from lilm_lightning.studies.sweep.variants import CheckedVariant


def overview(study: Study, checked: dict[str, list[CheckedVariant]]) -> list[str]:
    """A line for each variant, and the totals. `checked` has each under every tuned choice."""
    seeds = ", ".join(map(str, study.seeds))
    rungs = len({variant.rung.name for variant in study.variants if variant.rung.name})
    count = _counted(len(checked) // max(rungs, 1), "variant")
    count += f" at {_counted(rungs, 'rung')}" if rungs else ""
    lines = [f"{study.name}: {count}, seeds {seeds}"]
    width = max(map(len, checked))
    for variant in study.variants:
        first, *_ = choices = checked[variant.name]
        parameters, steps = first.experiment.facts.parameters, first.training.steps
        line = (
            f"  {variant.name:<{width}}  {parameters:,} parameters, {steps:,} steps, "
            f"{first.cost('tokens'):,} tokens, {first.cost('flops'):.3g} FLOPs"
        )
        if (devices := first.devices * first.nodes) > 1:
            line += f", on {devices} devices"
        if variant.tuned_at:
            line += f", as tuned at {variant.tuned_at}"
        elif variant.space:
            line += f", after {study.search.trials if study.search else len(choices)} trials"
        lines.append(line)
    tuned = [variant for variant in study.variants if variant.space and not variant.tuned_at]
    trials = [trial for variant in tuned for trial in checked[variant.name]]
    if rungs:
        runs = [first for first, *_ in checked.values()] * len(study.seeds)
        search = study.search
        runs += [checked[v.name][0] for v in tuned] * search.trials if search else trials
        lines.append(f"In all, {len(runs)} runs of {sum(r.cost('flops') for r in runs):.3g} FLOPs.")
    if not study.search and (saving := _saving(trials)):
        lines.append(f"With shared trunks, tuning costs {saving}.")
    if saving := _saving([first for first, *_ in checked.values()]):
        condition = ", if tuning chooses alike for them" if trials else ""
        lines.append(f"With shared trunks, each seed costs {saving}{condition}.")
    return lines


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def _saving(runs: Sequence[CheckedVariant]) -> str | None:
    """What shared trunks save, counting each run by the share of FLOPs that it trains itself."""
    ends = {end for run in runs for end in run.training.timeline.ends}
    cost, kept = 0.0, set[tuple[int, str]]()
    pairs = [(run, run.trunks(0, ends)) for run in runs]
    for run, trunks in sorted(pairs, key=lambda pair: pair[1].priority):
        start, _ = max(trunks.usable.items() & kept, default=(0, ""))
        kept.update((step, key) for step, key in trunks.kept.items() if step > start)
        cost += 1 - run.cost("flops", start) / run.cost("flops")
    return f"{round(cost, 2):g} runs, not {len(runs)}" if cost < len(runs) else None
