"""What the user should know of the prepared data."""

from collections.abc import Iterator
from typing import Any

from lilm_lightning.data.batches.conversation_rows import evaluation_rows
from lilm_lightning.data.batches.history import History
from lilm_lightning.data.batches.prepared import PreparedData
from lilm_lightning.data.batches.timeline import Timeline


def on_packing(
    prepared: PreparedData, timeline: Timeline, test_stride: int | None
) -> Iterator[str]:
    """Of the splits that have been prepared: how full the rows are, and what did not fit."""
    for stage in timeline.stages if "train" in prepared.splits else ():
        for name, packing in prepared.packings(stage).items():
            yield f"{name}: {packing}."
            if losses := packing.losses():
                yield f"warning: {name}: {losses}."
    for split, stride in (("val", None), ("test", test_stride)):
        for name, text in prepared.splits.get(split, {}).items():
            rows = (
                evaluation_rows(text, timeline.stages[0].seq_len, stride)
                if text.is_packed
                else None
            )
            if rows and (losses := rows.packing.losses()):
                yield f"{name} ({split}): {losses}."


def on_history(
    prepared: PreparedData, before: History, plan: History, hold_out: dict[str, Any] | None
) -> Iterator[str]:
    """`hold_out` has this run's settings for the automatic one, if it has that."""
    names = ", ".join(filter(prepared.was_divided_before, prepared.train))
    if names and before.held and not hold_out:
        yield f"What was held out of {names} stays out of training."
    elif names and hold_out and before.hold_out_settings != hold_out:
        yield (
            f"data.val_fraction and data.val_max_bytes cannot change the hold-out of {names}: "
            "the model has been trained on the rest."
        )
    now = plan.segment(before.step)
    lengths = {s.seq_len for s in before.segments if set(s.contents) & set(now.contents)}
    if lengths and now.seq_len not in lengths:
        yield f"data.seq_len {now.seq_len} cuts other windows, so a new pass starts."
