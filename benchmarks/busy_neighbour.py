"""Times the quickstart alone and beside one busy process, with OpenMP's two ways of waiting."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

QUICKSTART = Path(__file__).resolve().parents[1] / "experiments" / "quickstart.yaml"
# The first is what libgomp does when it is told nothing: it spins for a while, then sleeps.
WAITING = {"OpenMP's default": {"GOMP_SPINCOUNT": "300000"}, "lilm's default": {}}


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


def main() -> None:
    print(
        "| threads wait by | alone, tokens/s | beside a busy process | share |\n"
        + "| --- " * 4
        + "|"
    )
    for name, environment in WAITING.items():
        alone = speed(environment)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = speed(environment)
            finally:
                neighbour.kill()
        print(f"| {name} | {alone:,.0f} | {beside:,.0f} | {beside / alone:.0%} |", flush=True)


if __name__ == "__main__":
    main()
