"""Checks and times each change in lilm_lightning/speedups on the recipe's own step, in one go.

    python benchmarks/gpu_step.py --reference lilm_reference.py --nanochat ../nanochat

A variant is some changes joined by `+`, or a peer. Each is compiled and checked, and then timed
through `lightning fit` with the GPU to itself, in bf16 with dropout off. Those that change the
numbers also train for some hundred small steps. The table is rewritten after every result, and
whatever is unfinished at the deadline is left empty. Beside it lie each variant's log and profile.

It needs no network: it trains on the bytes of Python's own source. Flags that it does not know go
to `fit`, so --data.train and --data.tokenizer give it other text, as the loss of fp8_head deserves.
To rehearse it, give --device cpu --config experiments/smoke.yaml --data.micro_batch_size 6.
Triton's interpreter cannot multiply in bf16, so gate_kernel then needs --trainer.precision 32-true.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import gpu_jobs
import torch

from lilm_lightning import hardware

BF16 = "bf16_stream+cast_once+fused_sums+conv_kernel+gate_kernel"
FP8 = "bf16_stream+cast_once+fused_sums+conv_kernel+fp8_feed_forward+fp8_head"
# The most important come first. Each wave fits the memory of an H100 while it compiles.
WAVES = [
    [
        *("today", f"{BF16}+fit_micro_batch", "nanochat", f"{FP8}+fit_micro_batch"),
        *(BF16, FP8, "bf16_stream", "fp8_feed_forward", "fp8_head"),
        "bf16_stream+cast_once+fused_sums",
    ],
    [
        *("reference", "cast_once", "fused_sums", "fit_micro_batch", "conv_kernel", "gate_kernel"),
        *("no_mix_order", *gpu_jobs.ATTENTION),
    ],
    ["nanochat+fit_micro_batch"],
]
NOISE = "today, again"
# The most that a parameter's gradient may be off, as a share of its norm in float32.
BF16_ERROR, FP8_ERROR = 0.05, 0.4
COLUMNS = (
    *("variant", "gradient error", "rows", "tokens/s", "MFU", "against today", "GPU idle"),
    *("peak GB", "loss", "against today"),
)
LEGEND = f"""
The gradient error is the worst parameter's, against float32, in a model of three layers. It
fails above {BF16_ERROR}, or {FP8_ERROR} with fp8. `rows` are those of a micro-batch. Speeds are
compared in FLOP/s. `GPU idle` is the share of a step outside the kernels of its micro-batches,
so it includes the optimizer, and CUDA graphs could gain no more. The loss is the mean over the
last quarter of the steps, on the same batches for all, with the standard error over those.
`{NOISE}` shows the noise: it is timed after the first wave, and its learning rate warms up
one step longer.
"""


def parse() -> argparse.Namespace:
    full_size = Path(__file__).parents[1] / "experiments" / "lilm1-200m.yaml"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", type=Path, default=full_size)
    parser.add_argument("--reference", help="The path of lilm_reference.py.")
    parser.add_argument("--nanochat", help="The folder of a clone of nanochat.")
    parser.add_argument(
        "--only", nargs="+", metavar="VARIANT", help="Such as today cast_once+fused_sums."
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--steps", type=int, default=2, help="Timed steps of the recipe.")
    parser.add_argument("--loss-steps", type=int, default=240)
    parser.add_argument("--minutes", type=float, default=7.5, help="The deadline.")
    parser.add_argument("--out", type=Path, default=Path("gpu-step"), help="A folder.")
    options, options.fit_flags = parser.parse_known_args()
    if options.steps < 1 or options.loss_steps < 8:
        parser.error("--steps must be at least 1, and --loss-steps at least 8")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here. --help says how to rehearse on the CPU")
    return options


class Results:
    """What is known of each variant, and the table of it."""

    def __init__(self, variants: list[str], options: argparse.Namespace) -> None:
        self.of: dict[str, dict[str, Any]] = {name: {} for name in (*variants, NOISE)}
        self.path, self._lock = options.out / "table.md", Lock()
        self._device = hardware.device_name(torch.device(options.device))
        self._started = time.monotonic()

    def add(self, variant: str, found: dict[str, Any]) -> None:
        with self._lock:
            self.of[variant] |= found
            seconds = time.monotonic() - self._started
            rows = [COLUMNS, ["---"] * len(COLUMNS), *map(self._row, self.of)]
            lines = [f"{self._device}, torch {torch.__version__}, after {seconds:.0f} s", ""]
            lines += [f"| {' | '.join(row)} |" for row in rows]
            self.path.write_text("\n".join([*lines, LEGEND]))
            print(f"{seconds:3.0f} s | {' | '.join(self._row(variant))}", flush=True)

    def has_failed(self, variant: str) -> bool:
        found, limit = self.of[variant], FP8_ERROR if "fp8" in variant else BF16_ERROR
        return bool(found.get("failure")) or not found.get("error", 0) < limit

    def _row(self, variant: str) -> list[str]:
        found, today = self.of[variant], self.of.get("today", {})
        verdict = f"{found['error']:.3f}" if "error" in found else ""
        if self.has_failed(variant):
            verdict += f" failed {found.get('failure') or ''}"
        return [variant, verdict, *self._speed(found, today), *_loss(found, today)]

    def _speed(self, found: dict[str, Any], today: dict[str, Any]) -> list[str]:
        if "seconds" not in found:
            return [""] * 6
        peak = hardware.peak_flops(self._device, "bf16")
        busy = found.get("kernel_seconds", 0) * found["batch"] / found["rows"] / found["seconds"]
        return [
            str(found["rows"]),
            f"{found['tokens'] / found['seconds']:,.0f}",
            f"{_flop_rate(found) / peak:.1%}" if peak else "",
            f"{_flop_rate(found) / _flop_rate(today) - 1:+.1%}" if "seconds" in today else "",
            f"{1 - busy:.1%}" if busy else "",
            f"{found['peak_gb']:.1f}",
        ]


def _flop_rate(found: dict[str, Any]) -> float:
    return found["flops"] * found["tokens"] / found["seconds"]


def _loss(found: dict[str, Any], today: dict[str, Any]) -> list[str]:
    if "losses" not in found:
        return ["", ""]
    count = len(found["losses"]) // 4
    mean = f"{statistics.fmean(found['losses'][-count:]):.4f}"
    if "losses" not in today or found is today:
        return [mean, ""]
    gaps = torch.tensor(found["losses"][-count:]) - torch.tensor(today["losses"][-count:])
    return [mean, f"{gaps.mean():+.4f} ± {gaps.std() / count**0.5:.4f}"]


class Workers:
    """A process for each variant, which keeps its compiled graphs from one job to the next."""

    def __init__(self, results: Results, options: argparse.Namespace) -> None:
        self._results, self._options = results, options
        self._deadline = time.monotonic() + 60 * options.minutes
        self._of: dict[str, ProcessPoolExecutor] = {}

    def run(self, job: Callable[..., None], variant: str, *more: Any, row: str = "") -> None:
        """Do a job and note its result, or its failure. Past the deadline, do nothing."""
        if (left := self._deadline - time.monotonic()) <= 0:
            return
        if variant not in self._of:
            self._of[variant] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        future = self._of[variant].submit(gpu_jobs.run, job, variant, self._options, *more)
        try:
            found = future.result(left) | {"failure": None}
        except TimeoutError:
            return
        except Exception:
            with self.log(variant).open("a") as log:
                traceback.print_exc(file=log)
            self.close(variant)  # After an error, its CUDA context may be of no more use.
            found = {"failure": f"in {job.__name__}: see its log"}
        self._results.add(row or variant, found)

    def log(self, variant: str) -> Path:
        return self._options.out / f"{variant}.log"

    def close(self, variant: str) -> None:
        if worker := self._of.pop(variant, None):
            worker.shutdown(wait=False)


def changes_numbers(variant: str) -> bool:
    # fit_micro_batch would compile again for the small steps, and does not alter the numbers.
    return ("bf16_stream" in variant or "fp8" in variant) and "fit_micro_batch" not in variant


def time_wave(wave: list[str], workers: Workers, results: Results) -> None:
    passed = [variant for variant in wave if not results.of[variant].get("failure")]
    for variant in passed:
        workers.run(gpu_jobs.time_steps, variant)
    if "today" in passed:
        workers.run(gpu_jobs.time_steps, "today", row=NOISE)
    # One that did not fit while the others compiled gets a turn alone.
    for variant in wave:
        if variant not in passed and "out of memory" in workers.log(variant).read_text():
            workers.run(gpu_jobs.check, variant)
            if not results.of[variant]["failure"]:
                workers.run(gpu_jobs.time_steps, variant)


def compare_losses(wave: list[str], workers: Workers, results: Results, steps: int) -> None:
    warmup = steps // 4
    if "today" in wave:
        workers.run(gpu_jobs.train, "today", warmup)
        workers.run(gpu_jobs.train, "today", warmup + 1, row=NOISE)
    for variant in wave:
        if changes_numbers(variant) and not results.has_failed(variant):
            workers.run(gpu_jobs.train, variant, warmup)
        workers.close(variant)


def main() -> int:
    options = parse()
    absent = tuple(peer for peer in gpu_jobs.PEERS if not vars(options)[peer])
    waves = [options.only] if options.only else WAVES
    waves = [[name for name in wave if not name.startswith(absent)] for wave in waves]
    options.out.mkdir(parents=True, exist_ok=True)
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    # Each process would otherwise start a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    gpu_jobs.recipe(options)  # Refuses a wrong flag once, and not in every variant.
    results = Results([name for wave in waves for name in wave], options)
    workers, earlier = Workers(results, options), []
    for wave in [*waves, []]:
        # Nothing is timed here, so the last wave trains while this one compiles.
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            jobs = [threads.submit(compare_losses, earlier, workers, results, options.loss_steps)]
            jobs += [threads.submit(workers.run, gpu_jobs.check, variant) for variant in wave]
        for job in jobs:
            job.result()
        time_wave(wave, workers, results)
        earlier = wave
    for process in multiprocessing.active_children():
        process.kill()
    print(f"\n{results.path.read_text()}" if results.path.exists() else "Nothing finished in time.")
    if untimed := [name for wave in waves for name in wave if "seconds" not in results.of[name]]:
        print("To time the rest: --only today", *(name for name in untimed if name != "today"))
    return bool(untimed) or any(map(results.has_failed, results.of))


if __name__ == "__main__":
    sys.exit(main())
