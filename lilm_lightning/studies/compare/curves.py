"""A run's metrics from its first step, though its ancestors may have taken the early ones."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from lilm_lightning.runs.run_folder import RunFolder

#: By metric and step.
Curves = dict[str, dict[int, float]]

_VAL_TAG = "data.val.fingerprint"


def whole_curves(run: RunFolder) -> Curves:
    curves: Curves = defaultdict(dict)
    for row in run.metrics.rows():
        for key, value in row.metrics.items():
            curves[key][row.step] = value
    tags, tokens = run.info().tags, curves.get("train/tokens", {})
    parent, start = _branch_point(run)
    # A run that continues a staged one begins with a copy of its curves.
    before = whole_curves(parent) if parent and min(tokens, default=0) > start else {}
    if tokens and (rate := int(tags.get("model.flops_per_token", 0))):
        # Format 1 logged no FLOPs. The parent's tokens may have had another price.
        old_tokens, old_flops = (
            _at(before, f"train/{unit}", start) for unit in ("tokens", "flops")
        )
        estimated = {step: old_flops + (n - old_tokens) * rate for step, n in tokens.items()}
        curves["train/flops"] = estimated | curves["train/flops"]
    is_same_text = parent and len({r.info().tags.get(_VAL_TAG) for r in (parent, run)}) == 1
    for key, curve in before.items():
        if key.startswith("train/") or (key.startswith("val/") and is_same_text):
            curves[key] = {step: v for step, v in curve.items() if step <= start} | curves[key]
    return dict(curves)


def _branch_point(run: RunFolder) -> tuple[RunFolder | None, int]:
    tags = run.info().tags
    checkpoint = Path(tags.get("parent.checkpoint", ""))
    if tags.get("command") != "fit" or not (name := re.fullmatch(r"step-(\d+)", checkpoint.stem)):
        return None, 0
    # The folder of the runs may have moved.
    moved = run.path.resolve().parents[1].joinpath(*checkpoint.parts[-4:])
    return RunFolder.owning(moved) or RunFolder.owning(checkpoint), int(name[1])


def _at(curves: Curves, key: str, step: int) -> float:
    """A count at a step that may not have been logged."""
    counts = {0: 0.0} | curves.get(key, {})
    return float(np.interp(step, list(counts), list(counts.values())))
