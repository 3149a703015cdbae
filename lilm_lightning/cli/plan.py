import argparse
import json
import math
from dataclasses import asdict

from lilm_lightning.errors import UserError


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lightning plan",
        description="Print what an experiment will cost. It takes the settings of `lightning fit`, "
        "and its devices need not be here.",
        usage="%(prog)s --config FILE [options] [settings]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--gpu", metavar="NAME", help="Plan for this GPU, such as H100, A100 or L40S.")
    add("--tflops", type=float, help="The dense peak of one device, in place of a known GPU's.")
    add("--mfu", type=float, default=0.4, help="The share of the peak in use. By default 0.4.")
    add("--prepare", action="store_true", help="Tokenize large or remote data, to count epochs.")
    add("--format", choices=("text", "json"), default="text")
    options, settings = parser.parse_known_args(arguments)
    if not settings:
        parser.error("give an experiment with --config")
    if not 0 < options.mfu <= 1:
        raise UserError(f"--mfu is {options.mfu:g}.\nGive a share above 0 and up to 1, as in 0.4.")
    if options.tflops is not None and not 0 < options.tflops < math.inf:
        raise UserError(f"--tflops is {options.tflops:g}.\nGive a number above 0.")

    from lilm_lightning.config.lightning_cli import Experiment
    from lilm_lightning.plan.cost import estimate
    from lilm_lightning.plan.cost_sheet import cost_sheet

    cost = estimate(
        Experiment("plan", settings),
        gpu=options.gpu,
        tflops=options.tflops,
        mfu=options.mfu,
        prepare=options.prepare,
    )
    print(json.dumps(asdict(cost), indent=2) if options.format == "json" else cost_sheet(cost))
    return 0
