"""The speed of training without MLflow, and with each tracking URI given.

    python benchmarks/tracking.py sqlite:///mlflow.db http://127.0.0.1:5000

The runs take turns. Each is timed from its first step to its last, by the clock of its record.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from lilm_lightning.redaction import redact

QUICKSTART = Path(__file__).resolve().parents[1] / "experiments" / "quickstart.yaml"


def tokens_per_second(uri: str | None, steps: int) -> float:
    command = [sys.executable, "-m", "lilm_lightning", "fit", f"--config={QUICKSTART}"]
    command += [f"--trainer.max_steps={steps}", "--data.val_fraction=0"]
    command += [] if uri else ["--trainer.logger=false"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"MLFLOW_TRACKING_URI": uri or ""}
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=sys.stderr)
        (log,) = Path(folder).rglob("metrics.jsonl")
        first, *_, last = map(json.loads, log.read_text().splitlines())
    return (last["train/tokens"] - first["train/tokens"]) / (last["time"] - first["time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("uris", nargs="+", metavar="URI")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    speeds = {uri: [] for uri in (None, *options.uris)}
    for _ in range(options.rounds):
        for uri, rounds in speeds.items():
            rounds.append(tokens_per_second(uri, options.steps))
    for uri, rounds in speeds.items():
        ratio = statistics.median(rounds) / statistics.median(speeds[None])
        each = ", ".join(f"{speed:,.0f}" for speed in rounds)
        name = redact(uri or "no MLflow")
        print(f"{name}: {each} tokens/s; the median is {ratio:.3f} of no MLflow's")


if __name__ == "__main__":
    main()
