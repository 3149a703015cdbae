"""Times the quickstart alone and beside one busy process, with three ways for threads to wait."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

QUICKSTART = Path(__file__).resolve().parents[1] / "experiments" / "quickstart.yaml"
WAITING = {
    "spin long, as is OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "sleep at once": {"OMP_WAIT_POLICY": "PASSIVE"},
    "spin unless the cores are shared, as is lilm's default": {},
}


def speed(environment: dict[str, str]) -> float:
    flags = ["--trainer.max_steps=50", "--trainer.logger=false", "--data.val_fraction=0"]
    command = [sys.executable, "-m", "lilm_lightning", "fit", f"--config={QUICKSTART}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            command, cwd=folder, env=os.environ | environment, check=True, capture_output=True
        )
        lines = next(Path(folder).rglob("metrics.jsonl")).read_text().splitlines()
    speeds = [json.loads(line).get("perf/tokens_per_second") for line in lines]
    return statistics.median(list(filter(None, speeds))[1:])


def alone_and_beside(environment: dict[str, str]) -> tuple[float, float]:
    alone = speed(environment)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return alone, speed(environment)
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| waiting threads | alone, tokens/s | beside a busy process | share |\n"
        + "| --- " * 4
        + "|"
    )
    rounds = [[alone_and_beside(way) for way in WAITING.values()] for _ in range(options.rounds)]
    for name, pairs in zip(WAITING, zip(*rounds, strict=True), strict=True):
        alone, beside = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {alone:,.0f} | {beside:,.0f} | {beside / alone:.0%} |")


if __name__ == "__main__":
    main()
