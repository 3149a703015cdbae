"""Times DPO and GRPO with `lightning fit`, and with TRL at its defaults and at tuned settings.

The data is made from conversations. A pair's rejected answer is that of another conversation. The
reward differs within nearly every group, so that `fit` gains nothing from skipping equal ones.
Both sides have the same model, precision, template and data, and each runs in a process of its own.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from lightning.pytorch import Callback

TUNED = {"activation_checkpointing": False}
TRL_SETTINGS = {
    "trl": {},
    "trl-tuned": TUNED,
    "trl-eager": TUNED | {"model_init_kwargs": {"attn_implementation": "eager"}},
    "trl-bf16": TUNED | {"model_init_kwargs": {"dtype": "bfloat16"}},
}
BY_LENGTH = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}


def reward(answer: str, record: dict) -> float:
    return zlib.crc32(answer.encode()) / 2**32


class TimeSteps(Callback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def note(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        Path("ends.json").write_text(json.dumps(self.ends))

    def on_train_batch_end(self, *_) -> None:
        self.note()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=("dpo", "grpo"))
    parser.add_argument("data", type=Path, help="JSON Lines with `messages`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=["fit", *TRL_SETTINGS])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=1, help="Steps that are not timed.")
    parser.add_argument("--batch", type=int, default=8, help="Pairs or prompts in a step.")
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--compile", action="store_true", help="On both sides.")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not 1 <= options.warmup < options.steps:
        parser.error("--warmup must be at least 1, and below --steps")
    return options


def make_rows(options) -> list[dict]:
    lines = options.data.read_text(encoding="utf-8-sig").split("\n")
    chats = [json.loads(line)["messages"] for line in lines if line.strip()]
    draw = random.Random(0)
    chosen = draw.choices(chats, k=options.steps * options.batch)
    if options.objective == "grpo":
        return [{"prompt": chat[:-1]} for chat in chosen]
    return [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": draw.choice(chats)[-1:]}
        for chat in chosen
    ]


def fit(options, rows: list[dict]) -> float:
    """Train, and give the pairs or prompts that a step holds."""
    from lilm_lightning import LilmDataModule
    from lilm_lightning.cli.main import main

    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"train": "rows.jsonl", "val_fraction": 0, "seq_len": 1024, "batch_size": options.batch}
    objective, held = {"class_path": "DPO"}, options.batch
    if options.objective == "dpo":
        # As many rows as hold a step's pairs, which the packing decides.
        probe = LilmDataModule(**data, tokenizer=options.model)
        probe.read_as("pairs")
        (packing,) = probe.prepared.packings(probe.timeline.stages[0]).values()
        pairs_a_row = (packing.conversations - packing.too_long) / packing.rows
        data["batch_size"] = math.floor(options.batch / pairs_a_row) or 1
        held = data["batch_size"] * pairs_a_row
    else:
        sampling = {"group_size": options.group_size, "max_new_tokens": options.max_new_tokens}
        objective = {"class_path": "GRPO", "init_args": {"reward": "objectives.reward", **sampling}}
    model = {"init_from": options.model, "objective": objective, "compile": options.compile}
    trainer = {"max_steps": options.steps, "devices": 1, "precision": "bf16-mixed"}
    trainer |= {"logger": False, "enable_checkpointing": False}
    trainer["callbacks"] = [{"class_path": "objectives.TimeSteps"}]
    settings = {"model": model | {"optimizer": {"lr": 1e-6}}, "data": data, "trainer": trainer}
    Path("fit.yaml").write_text(json.dumps(settings))
    if main(["fit", "--config=fit.yaml"]):
        sys.exit(1)
    return held


def trl(options, rows: list[dict]) -> float:
    import transformers
    import trl
    from datasets import Dataset

    from lilm_lightning import hardware

    if options.side != "trl":  # As `fit` does. It spares a CPU many page faults.
        hardware.keep_freed_memory()
    timer = TimeSteps()

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__) -> None:
            timer.note()

    settings = {"max_steps": options.steps, "bf16": True, "use_cpu": not torch.cuda.is_available()}
    settings |= {"save_strategy": "no", "report_to": "none", "torch_compile": options.compile}
    settings |= TRL_SETTINGS[options.side]
    # AutoTokenizer would split digits otherwise than the model's tokenizer.json does.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(options.model)
    for row in rows if options.objective == "dpo" else ():  # For group_by_length.
        sides = (row["prompt"] + row[side] for side in ("chosen", "rejected"))
        row["length"] = max(len(tokenizer.apply_chat_template(s)["input_ids"]) for s in sides)
    shared = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    shared["callbacks"] = [Timer()]
    if options.objective == "dpo":
        settings |= BY_LENGTH if options.side != "trl" else {}
        config = trl.DPOConfig("out", per_device_train_batch_size=options.batch, **settings)
        trl.DPOTrainer(options.model, args=config, **shared).train()
        return options.batch

    def rewards(completions, **_) -> list[float]:
        return [reward(each[0]["content"], {}) for each in completions]

    config = trl.GRPOConfig(
        "out",
        per_device_train_batch_size=options.batch * options.group_size,
        num_generations=options.group_size,
        max_completion_length=options.max_new_tokens,
        **settings,
    )
    trl.GRPOTrainer(options.model, rewards, args=config, **shared).train()
    return options.batch


def main() -> None:
    options = parse()
    if options.side:
        rows, home = make_rows(options), Path.cwd()
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            held = (fit if options.side == "fit" else trl)(options, rows)
            ends = json.loads(Path("ends.json").read_text())[options.warmup - 1 :]
            os.chdir(home)
        print(f"\n{held} {(ends[-1] - ends[0]) / (len(ends) - 1)}")
        return
    unit = "pairs" if options.objective == "dpo" else "prompts"
    print(f"| side | {unit} a step | seconds a step | {unit}/s |\n" + "| --- " * 4 + "|")
    for side in options.only:
        command = [sys.executable, __file__, *sys.argv[1:], f"--side={side}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            print(f"| {side} | failed | | |", flush=True)
            continue
        held, seconds = map(float, done.stdout.splitlines()[-1].split())
        print(f"| {side} | {held:.1f} | {seconds:.3g} | {held / seconds:.3g} |", flush=True)


if __name__ == "__main__":
    main()
