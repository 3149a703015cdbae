"""Times whole optimizer steps of `lightning fit`, the reference model and other trainers' models.

The contenders take turns, each in a fresh process with the same allocator settings.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lilm_lightning  # noqa: F401 - asks for huge pages for every contender, ahead of torch

# isort: split
import torch
import torch.nn.functional as F
from contenders import measure

from lilm_lightning import hardware
from lilm_lightning.model.layers import project

CONTENDERS = [
    "fit",
    "bare-loop",
    "reference",
    "reference-compiled",
    "lfm2",
    "llama",
    "nanochat",
    "litgpt",
    "muon-alone",
]
LARGE_BATCH_TOKENS = 2**19


def parse() -> argparse.Namespace:
    full_size = Path(__file__).parents[1] / "experiments" / "lilm1-200m.yaml"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=full_size, help="Gives the model's shape.")
    parser.add_argument("--reference", help="The path of lilm_reference.py.")
    parser.add_argument("--nanochat", help="The folder of a clone of nanochat.")
    parser.add_argument("--litgpt", help="The folder of a clone of litgpt.")
    parser.add_argument("--profile", action="store_true", help="Also profile a whole step.")
    parser.add_argument("--seq-len", type=int, help="Default: the config's.")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], help="Default: as fit.")
    parser.add_argument("--dropout", action="store_true", help="Keep the config's dropout.")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--warmup", type=int, default=3, help="Steps that are not timed.")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if min(options.warmup, options.steps, options.rounds) < 1:
        parser.error("--warmup, --steps and --rounds must be at least 1")
    options.config = options.config.resolve()
    options.precision = options.precision or hardware.default_precision(options.device)
    absent = tuple(name for name in ("reference", "nanochat", "litgpt") if not vars(options)[name])
    options.only = [name for name in options.only if not name.startswith(absent)]
    return options


def matmul_rate(device: torch.device, precision: str) -> float:
    """FLOP/s of the best of several large square products, by the fastest library in torch."""
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if "bf16" in precision else torch.float32
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    times = []
    for linear in (F.linear, project) * 8:
        started = time.perf_counter()
        with torch.no_grad():
            linear(left, right)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def main() -> None:
    options = parse()
    device = torch.device(options.device)
    hardware.keep_freed_memory()  # Or the matmul rate would pay for fresh pages.
    results: dict[str, list[dict[str, float]]] = {name: [] for name in options.only}
    rates = []
    for _ in range(options.rounds):
        for name in options.only:
            rates.append(matmul_rate(device, options.precision))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name].append(process.submit(measure, name, options).result())

    name_of_device, rate = hardware.device_name(device), max(rates)
    peak = hardware.peak_flops(name_of_device, options.precision)
    print(f"\n{name_of_device}, torch {torch.__version__}, {options.precision}")
    print(f"Measured matmul rate: {rate / 1e9:,.0f} GFLOP/s\n")
    print("| contender | tokens/s | slowest, fastest | peak GB | GFLOP/s | MFU | of matmul |")
    print("| --- " * 7 + "|")
    muon, speeds, work = results.pop("muon-alone", None), {}, {}
    for name, rounds in results.items():
        each = [one["tokens"] / one["seconds"] for one in rounds]
        speeds[name] = statistics.median(each)
        flops = work[name] = speeds[name] * rounds[0]["flops"] / rounds[0]["tokens"]
        print(
            f"| {name} | {speeds[name]:,.1f} | {min(each):,.1f}, {max(each):,.1f} "
            f"| {max(one['peak_gb'] for one in rounds):.1f} | {flops / 1e9:,.0f} "
            f"| {f'{flops / peak:.1%}' if peak else 'unknown'} | {flops / rate:.0%} |"
        )
    if ours := speeds.pop("fit", None):
        print()
        for name, speed in speeds.items():
            ratio = work["fit"] / work[name]
            print(f"fit is {ours / speed:.3f} times {name} in tokens, and {ratio:.3f} in FLOPs")
    if ours and muon:
        seconds = statistics.median(one["seconds"] for one in muon)
        share = seconds / (seconds + LARGE_BATCH_TOKENS / ours)
        print(f"Muon takes {seconds:.3g} s: {share:.2%} of a step of {LARGE_BATCH_TOKENS:,} tokens")


if __name__ == "__main__":
    main()
