"""Time every command through the command line, on a small input and on a large one.

    python benchmarks/commands.py CORPUS [--before CHECKOUT] [--size small] [--only fit export]

CORPUS is a file or folder with tens of MB of text. Each figure is the wall time of a new process,
from its start to its exit. Each checkout gets a new working folder, token cache and mlflow.db.

| | small | large |
| --- | --- | --- |
| model | experiments/smoke.yaml | lilm1-200m, uncompiled. `chat` takes SmolLM2-135M-Instruct |
| `fit` | 30 steps | one step of 256 tokens, a validation and a checkpoint of 3 GB |
| text | 200 kB of Python | CORPUS, with SmolLM2's tokenizer |
| `sweep` | trains 2 variants of 2 seeds | checks 10 variants of 10 seeds |
| `compare` | those 4 runs | 100 runs, each with 2,000 lines of metrics |
| `sync` | one run | one of those 100 |

`validate` and `test` score about 10 kB, `evaluate` 20 questions, and `generate` and `chat` write
one token, so that the figures show the wait and not the model's speed.
"""

import argparse
import compileall
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

HERE = Path(__file__).resolve().parents[1]
TOKENIZER, CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOKE = "--config experiments/smoke.yaml"
WORDS = {
    "small": {
        "experiment": f"{SMOKE} --name model",
        "chat": "talker",
        "sweep": "few.yaml",
        "runs": "few",
        "run": "runs/model",
    },
    "large": {
        "experiment": "--config large.yaml --name model",
        "chat": CHAT_MODEL,
        "sweep": "many.yaml --check",
        "runs": "long",
        "run": "long/variant-0/0",
    },
}
#: In order, each row's command, and the row that must have run before it.
ROWS = {
    "--help": ("--help", None),
    "fit --help": ("fit --help", None),
    "generate --help": ("generate --help", None),
    "a mistyped key": ("fit {experiment} --trainer.max_step 3", None),
    "a mistyped argument of the optimizer": ("fit {experiment} --model.optimizer.rl 3", None),
    "init": ("init", None),
    "prepare": ("prepare {experiment}", None),
    "plan": ("plan {experiment}", "prepare"),
    "inspect": ("inspect {experiment} --step 1", "prepare"),
    "fit": ("fit {experiment}", "prepare"),
    "validate": ("validate --ckpt_path model", "fit"),
    "test": ("test --ckpt_path model --data.test test.txt", "fit"),
    "generate": ("generate --ckpt_path model --prompt The --max_new_tokens 1", "fit"),
    "chat": ("chat --ckpt_path {chat} --prompt Hello --max_new_tokens 1", None),
    "evaluate": ("evaluate --ckpt_path model --include_path tasks --tasks quiz", "fit"),
    "export --format lilm": ("export --ckpt_path model --out lilm", "fit"),
    "export --format transformers": (
        "export --ckpt_path model --out hf --format transformers",
        "fit",
    ),
    "export --format gguf": ("export --ckpt_path model --out model.gguf", "fit"),
    "sweep": ("sweep --config {sweep}", None),
    "compare": ("compare {runs}", "sweep"),
    "sync": ("sync {run}", "fit"),
}
SAME_AT_ANY_SIZE = ("--help", "fit --help", "generate --help", "init")


class Workplace:
    """A folder in which one checkout runs the commands of one size."""

    def __init__(self, checkout: Path, size: str, folder: Path, corpus: Path) -> None:
        self.size, self.folder, self.seconds = size, folder, {}
        self.environment = os.environ | {
            "PYTHONPATH": str(checkout),
            "LILM_CACHE": str(folder / "cache"),
            "XDG_STATE_HOME": str(folder / "state"),
            "HF_DATASETS_CACHE": str(folder / "datasets"),
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}",
        }
        compileall.compile_dir(checkout / "lilm_lightning", quiet=1)  # As pip leaves it.
        write_inputs(folder, corpus)
        self.time("init")

    def time(self, row: str) -> float:
        if row not in self.seconds:
            command, earlier = ROWS[row]
            if self.size == "large" and row in ("compare", "sync"):
                self._write_long_runs()
            elif earlier:
                self.time(earlier)
            if self.size == "small" and row == "chat":
                chats = "--data.train experiments/chats/toy.jsonl --name talker"
                self.run(f"fit {SMOKE} {chats} --trainer.logger false")
            code = 1 if "mistyped" in row else 0
            self.seconds[row] = self.run(command.format(**WORDS[self.size]), code)
            print(f"{self.size} {row}: {self.seconds[row]:.1f} s", file=sys.stderr)
        return self.seconds[row]

    def run(self, command: str, code: int = 0) -> float:
        words = [sys.executable, "-m", "lilm_lightning", *shlex.split(command)]
        start = time.perf_counter()
        done = subprocess.run(words, cwd=self.folder, env=self.environment, capture_output=True)
        if done.returncode != code:
            sys.exit(f"lightning {command} gave {done.returncode}:\n{done.stderr.decode()}")
        return time.perf_counter() - start

    def _write_long_runs(self) -> None:
        if not (self.folder / "long").exists():
            self.run(f"fit {SMOKE} --name pattern --trainer.logger false")
            (pattern,) = self.folder.glob("runs/pattern/*/run.json")
            for variant in range(10):
                for seed in range(10):
                    write_long_run(pattern.parent, self.folder / "long", variant, seed)


def write_inputs(folder: Path, corpus: Path) -> None:
    large = yaml.safe_load((HERE / "experiments" / "lilm1-200m.yaml").read_text())
    large["model"]["compile"], large["trainer"]["max_steps"] = False, 1
    large["data"] |= {"train": str(corpus), "seq_len": 256, "batch_size": 1, "val_max_bytes": 10**4}
    rates = {f"rate-{n}": {"model.optimizer.lr": 0.001 * n} for n in range(1, 11)}
    few = {name: rates[name] for name in ("rate-5", "rate-10")}
    quiz = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    files = {
        "large.yaml": large,
        "few.yaml": {"base": "experiments/smoke.yaml", "seeds": [1, 2], "variants": few},
        "many.yaml": {"base": "large.yaml", "seeds": list(range(10)), "variants": rates},
        "tasks/quiz.yaml": quiz,
    }
    (folder / "tasks").mkdir()
    for name, content in files.items():
        (folder / name).write_text(yaml.safe_dump(content, sort_keys=False))
    sums = [{"question": f"{n} + {n} =", "choices": [str(2 * n), "none"]} for n in range(20)]
    (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (folder / "test.txt").write_text((HERE / "docs" / "data.md").read_text()[: 10**4])


def write_long_run(pattern: Path, root: Path, variant: int, seed: int) -> None:
    """Copy a real run's record under another rate and seed, with its metrics drawn out."""
    folder = root / f"variant-{variant}" / str(seed)
    folder.mkdir(parents=True)
    info = json.loads((pattern / "run.json").read_text())
    info |= {"name": folder.parent.name, "id": f"{variant}-{seed}"}
    (folder / "run.json").write_text(json.dumps(info))
    settings = yaml.safe_load((pattern / "config.yaml").read_text())
    settings["seed_everything"] = seed
    settings["model"]["optimizer"]["init_args"]["lr"] *= 1 + variant
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))

    rows = [json.loads(line) for line in (pattern / "metrics.jsonl").read_text().splitlines()]
    train, val = (next(row for row in rows if key in row) for key in ("train/loss", "val/loss"))
    noise, lines = random.Random(info["id"]), []
    for step in range(1, 2001):
        loss = 2 + 4 / step**0.3 + 0.002 * variant + noise.gauss(0, 0.01)
        counts = {key: step * train[key] for key in ("train/tokens", "train/flops")}
        lines.append(train | counts | {"step": step, "train/loss": loss})
        if step % 100 == 0:
            lines.append(val | {"step": step, "val/loss": loss})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--before", type=Path, help="Another checkout, for columns of its own.")
    parser.add_argument("--size", choices=list(WORDS), help="By default, both.")
    parser.add_argument("--only", nargs="+", default=[""], help="How the wanted rows begin.")
    options = parser.parse_args()
    rows = [row for row in ROWS if row.startswith(tuple(options.only))]
    sizes = [options.size] if options.size else list(WORDS)
    checkouts = {", before": options.before.resolve()} if options.before else {}
    if "large" in sizes:  # No download is timed.
        snapshot_download(TOKENIZER, allow_patterns="*.json")
        snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "model.safetensors"])

    columns = {}
    for size in sizes:
        wanted = [row for row in rows if size == sizes[0] or row not in SAME_AT_ANY_SIZE]
        for label, checkout in (checkouts | {"": HERE}).items():
            with tempfile.TemporaryDirectory() as folder:
                place = Workplace(checkout, size, Path(folder), options.corpus.resolve())
                columns[size + label] = {row: f"{place.time(row):.1f}" for row in wanted}
    print("| seconds |", " | ".join(columns), "|\n| --- |" + " --- |" * len(columns))
    for row in rows:
        name = row if "mistyped" in row else f"`{row}`"
        print(f"| {name} |", " | ".join(column.get(row, "") for column in columns.values()), "|")


if __name__ == "__main__":
    main()
