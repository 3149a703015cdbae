import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from lilm_lightning.atomic import replacing
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import checked_line
from lilm_lightning.errors import UserError


def command(
    *settings: str,
    gpu: str | None = None,
    tflops: float | None = None,
    mfu: float = 0.4,
    memory_gb: float | None = None,
    network_gbps: float = 100,
    link_gbps: float | None = None,
    prepare: bool = False,
    plot: Path | None = None,
    format: Literal["text", "json"] = "text",
) -> None:
    """Print what an experiment will cost.

    It takes the settings of `lightning fit`, and its devices need not be here.

    Args:
        gpu: Plan for this GPU, such as H100, A100-40GB or L40S.
        tflops: The dense peak of one device, in place of a known GPU's.
        mfu: The share of the peak in use.
        memory_gb: The memory of one device, in place of a known GPU's.
        network_gbps: Gbit/s from one machine to the others, over all its network cards.
        link_gbps: Gbit/s from one device to the others of its machine, in place of a known GPU's.
        prepare: Tokenize large or remote data, to count epochs.
        plot: Draw the rate and the mixture over the steps into a .png, .svg or .pdf file.
        format: Print a sheet to read, or JSON.
    """
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu is {mfu:g}.\nGive a share above 0 and up to 1, as in 0.4.")
    sizes = {"memory_gb": memory_gb, "network_gbps": network_gbps, "link_gbps": link_gbps}
    for flag, size in (sizes | {"tflops": tflops}).items():
        if size is not None and not 0 < size < math.inf:
            raise UserError(f"--{flag} is {size:g}.\nGive a number above 0.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot is {plot}.\nGive a .png, .svg or .pdf file.")

    with heavy_imports():
        line = checked_line(settings)
        from lilm_lightning.plan.cost import estimate
        from lilm_lightning.plan.cost_sheet import cost_sheet
        from lilm_lightning.plan.devices import Assumptions
        from lilm_lightning.training.build import read_request

    assumed = Assumptions(gpu, tflops, mfu, memory_gb, network_gbps, link_gbps)
    cost = estimate(read_request("plan", line), assumed, prepare=prepare)
    if format == "json":
        print(json.dumps({k: v for k, v in asdict(cost).items() if k != "rates"}, indent=2))
    else:
        encoding = sys.stdout.encoding
        print(cost_sheet(cost).encode(encoding, "replace").decode(encoding))
    if plot:
        from lilm_lightning.plan.charts import image

        with replacing(plot) as file:
            file.write(image(cost, plot.suffix[1:].lower()))
