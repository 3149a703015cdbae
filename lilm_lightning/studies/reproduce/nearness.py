"""How near a reproduction came to its original, and what differed between the two."""

import math
from typing import Any

from lilm_lightning.config.layers import class_paths
from lilm_lightning.config.metrics import fingerprint_of, kind_of
from lilm_lightning.config.settings import has_role
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.escaping import aligned, printable
from lilm_lightning.runs.code_secrets import is_same_code
from lilm_lightning.runs.original import Original

_OF_THE_MACHINE = ("hardware.", "version.", "lilm.git.")


def report(original: Original, again: Original, first_step: int, notes: list[str]) -> str:
    """Compare the steps after `first_step`. `notes` are differences that are known already."""
    lines = [f"Reproduced {original.shown} as {again.shown}.", ""]
    lines += _compare_curves(original, again, first_step)
    differed = _differences(original, again) + _asked_otherwise(original, again)
    differed += notes + _changes_in_mid_run(original)
    if differed:
        lines += ["What differed:", *(f"  {line}" for line in differed)]
    else:
        lines.append("The versions, the hardware and the precision were the same.")
    return "".join(f"{printable(line)}\n" for line in lines)


def _compare_curves(original: Original, again: Original, first_step: int) -> list[str]:
    rows, gaps = [("metric", "step", "original", "again", "largest gap")], list[float]()
    for metric, new in again.curves.items():
        old = original.curves.get(metric, {})
        by_step = {n: _gap(old[n], new[n]) for n in sorted(new) if n in old and n > first_step}
        if by_step and kind_of(metric) != "label":
            last, worst = max(by_step), max(by_step, key=lambda step: by_step[step])
            largest = f"{by_step[worst]:.2g} at step {worst}" if by_step[worst] else "0"
            rows.append((metric, str(last), f"{old[last]:.6f}", f"{new[last]:.6f}", largest))
            gaps += by_step.values()
    if not gaps:
        return ["The two have no metric at the same step, so there is nothing to compare."]

    lines = aligned(rows, "<<<<<")
    unequal = sum(map(bool, gaps))
    verdict = f"{unequal:,} of {len(gaps):,} points differ."
    lines += ["", verdict if unequal else f"All {len(gaps):,} points are equal."]
    ends = [max(run.curves.get("train/loss", {}), default=0) for run in (original, again)]
    if ends[0] != ends[1]:
        lines.append(f"The original's curve ends at step {ends[0]}, and this one at {ends[1]}.")
    return lines


def _gap(one: float, other: float) -> float:
    if one == other or (math.isnan(one) and math.isnan(other)):
        return 0
    return math.inf if math.isnan(one - other) else abs(one - other)


def _differences(original: Original, again: Original) -> list[str]:
    then, now = _conditions(original), _conditions(again)
    # A version that only one of them recorded says nothing.
    keys = [k for k in then | now if (k in then and k in now) or not k.startswith(_OF_THE_MACHINE)]
    return [f"{k}: {then.get(k)} -> {now.get(k)}" for k in keys if then.get(k) != now.get(k)]


def _asked_otherwise(original: Original, again: Original) -> list[str]:
    lines = []
    for metric in again.curves:
        then, now = (run.curves.get(fingerprint_of(metric), {}) for run in (original, again))
        if kind_of(metric) == "score" and any(then.get(n, now[n]) != now[n] for n in now):
            lines.append(f"{metric}: other questions, other columns beside them, or other code")
    return lines


def _conditions(run: Original) -> dict[str, Any]:
    """What may move the numbers of one experiment, as it was at the run's first start."""
    found = run.facts.labels | flatten(run.settings)
    if start := run.first_start:
        found |= start.context
        found |= {f"version.{name}": number for name, number in start.recipe.versions.items()}
    if callbacks := found.get("trainer.callbacks"):
        found["trainer.callbacks"] = ", ".join(map(str, class_paths(callbacks)))
    return {key: value for key, value in found.items() if _moves_numbers(key)}


def _moves_numbers(key: str) -> bool:
    is_setting = has_role(key, "condition", "speed") or key == "trainer.strategy"
    return is_setting or key.startswith(_OF_THE_MACHINE)


def _changes_in_mid_run(original: Original) -> list[str]:
    """Say what the original's resumes changed. A reproduction keeps to its first start."""
    lines = []
    first = original.recipe.code if original.recipe else {}
    later = {str(start.number): start.recipe.code for start in original.starts}
    for number, changed in original.facts.resumes.items():
        parts = [f"{key} {value}" for key, value in changed.items() if _moves_numbers(key)]
        for name, content in later.get(number, {}).items():
            if name in first and not is_same_code(first[name], content):
                parts.append(f"an edited {name}")
        if parts:
            lines.append(f"after step {changed.get('step')}, the original had {', '.join(parts)}")
    return lines
