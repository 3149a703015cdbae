"""Sets the memory that `lightning plan` estimates beside the peak of a real run.

python benchmarks/plan_memory.py [a word that the cases' names have] [--SETTING=VALUE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = [
    f"--config={Path(__file__).resolve().parents[1] / 'experiments' / 'lilm1-200m.yaml'}",
    "--data.train=python-stdlib",
    "--data.tokenizer=bytes",
    "--data.val_fraction=0",
    "--data.batch_size=1",
    "--model.compile=false",
    "--trainer.max_steps=3",
    "--trainer.devices=1",
    "--trainer.logger=false",
    "--trainer.enable_checkpointing=false",
]
SMALL = "--model.config.n_embd=256 --model.config.intermediate_size=704 --data.seq_len=512"
CASES = {
    "full size": "",
    "full size, compiled": "--model.compile=true",
    "full size, recomputing": "--model.config.activation_checkpointing=true",
    "small, float32, Muon": f"{SMALL} --data.batch_size=4 --trainer.precision=32-true "
    "--model.optimizer=Muon",
    "small, DDP on 2": f"{SMALL} --data.batch_size=8 --trainer.devices=2 --trainer.strategy=ddp",
    "full size, 256 tokens, FSDP on 2": "--data.seq_len=256 --data.batch_size=2 "
    "--trainer.devices=2 --trainer.strategy=fsdp",
}


def main() -> None:
    print("| case | estimate GB | measured GB | error |\n| --- | --- | --- | --- |")
    lightning = [sys.executable, "-m", "lilm_lightning"]
    word = "" if len(sys.argv) < 2 or sys.argv[1].startswith("--") else sys.argv.pop(1)
    for name, flags in CASES.items():
        if word not in name:
            continue
        settings = [*COMMON, *flags.split(), *sys.argv[1:]]
        plan = json.loads(subprocess.check_output([*lightning, "plan", *settings, "--format=json"]))
        with tempfile.TemporaryDirectory() as folder:
            fit = [*lightning, "fit", *settings]
            subprocess.run(fit, cwd=folder, check=True, stdout=sys.stderr)
            (log,) = Path(folder).rglob("metrics.jsonl")
            rows = map(json.loads, log.read_text().splitlines())
            measured = max(row.get("perf/peak_memory_gb", 0) for row in rows)
        estimate = plan["memory_bytes"]["total"] / 1e9
        error = estimate / measured - 1
        print(f"| {name} | {estimate:.2f} | {measured:.2f} | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
