"""What a study will cost, as `sweep --check` prints it."""

from collections.abc import Sequence

from lilm_lightning.studies.sweep.study import Study
from lilm_lightning.studies.sweep.variants import CheckedVariant


def overview(study: Study, checked: dict[str, list[CheckedVariant]]) -> list[str]:
    """A line for each variant, and the totals. `checked` has each under every tuned choice."""
    lines = [f"{study.name}: seeds {', '.join(map(str, study.seeds))}"]
    firsts = [first for first, *_ in checked.values()]
    runs = firsts * len(study.seeds)
    width = max(map(len, checked))
    for variant in study.variants:
        first, *_ = choices = checked[variant.name]
        parameters, steps = first.experiment.facts.parameters, first.training.steps
        line = (
            f"  {variant.name:<{width}}  {parameters:,} parameters, {steps:,} steps, "
            f"{first.cost('tokens'):,} tokens, {first.cost('flops'):.3g} FLOPs"
        )
        if variant.tuned_at:
            line += f", as tuned at {variant.tuned_at}"
        elif variant.space:
            trials = [first] * study.search.trials if study.search else choices
            line += f", after {len(trials)} trials"
            runs += trials
        lines.append(line)
    lines.append(f"In all, {len(runs)} runs of {sum(r.cost('flops') for r in runs):.3g} FLOPs.")
    if (cost := _cost_with_trunks(firsts)) < len(firsts):
        saving = f"{round(cost, 2):g} runs, not {len(firsts)}"
        condition = ", if tuning chooses alike" if any(v.space for v in study.variants) else ""
        lines.append(f"With shared trunks, each seed costs {saving}{condition}.")
    return lines


def _cost_with_trunks(runs: Sequence[CheckedVariant]) -> float:
    """The number of runs, counting each by the share of its FLOPs that it trains itself."""
    ends = {end for run in runs for end in run.training.timeline.ends}
    cost, kept = 0.0, set[tuple[int, str]]()
    pairs = [(run, run.trunks(0, ends)) for run in runs]
    for run, trunks in sorted(pairs, key=lambda pair: pair[1].priority):
        start, _ = max(trunks.usable.items() & kept, default=(0, ""))
        kept.update((step, key) for step, key in trunks.kept.items() if step > start)
        cost += 1 - run.cost("flops", start) / run.cost("flops")
    return cost
