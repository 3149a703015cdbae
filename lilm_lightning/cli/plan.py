import json
import math
from dataclasses import asdict
from typing import Literal

from lilm_lightning.errors import UserError


def command(
    *settings: str,
    gpu: str | None = None,
    tflops: float | None = None,
    mfu: float = 0.4,
    prepare: bool = False,
    format: Literal["text", "json"] = "text",
) -> None:
    """Print what an experiment will cost.

    It takes the settings of `lightning fit`, and its devices need not be here.

    Args:
        gpu: Plan for this GPU, such as H100, A100 or L40S.
        tflops: The dense peak of one device, in place of a known GPU's.
        mfu: The share of the peak in use.
        prepare: Tokenize large or remote data, to count epochs.
        format: Print a sheet to read, or JSON.
    """
    if not settings:
        raise UserError("There is no experiment to plan.\nGive one with --config FILE.")
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is {mfu:g}.\nGive a share above 0 and up to 1, as in 0.4.")
    if tflops is not None and not 0 < tflops < math.inf:
        raise UserError(f"--tflops is {tflops:g}.\nGive a number above 0.")

    from lilm_lightning.config.lightning_cli import Experiment
    from lilm_lightning.plan.cost import estimate
    from lilm_lightning.plan.cost_sheet import cost_sheet

    cost = estimate(
        Experiment("plan", list(settings)),
        gpu=gpu,
        tflops=tflops,
        mfu=mfu,
        prepare=prepare,
    )
    print(json.dumps(asdict(cost), indent=2) if format == "json" else cost_sheet(cost))
