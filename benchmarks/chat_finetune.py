"""Fine-tunes a model on conversations with `lightning fit`, and with TRL's SFTTrainer.

Both take the same number of steps over the same conversations, with one template and optimizer,
and learn from the answers alone. TRL makes one pass, and is otherwise at its defaults. Our steps
have room for as many tokens, so what packing leaves empty is missing from our pass. transformers
then scores both results on the same held-out answers, in float32.
"""

# ruff: noqa: E402
import os

# Importing lilm_lightning sets OpenMP's waiting. Each side is to start as it would from a shell.
ENVIRONMENT = dict(os.environ)

# isort: split
import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback

from lilm_lightning import hardware
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.hub.layout import to_transformers
from lilm_lightning.data import IGNORE_INDEX
from lilm_lightning.model import LilmConfig

# ChatML. TRL needs the markers to find the answers.
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# TRL's defaults.
CONVERSATIONS_A_STEP, MAX_LENGTH = 8, 1024
TRL_SETTINGS = {
    "trl": {},
    "trl-tuned": {"activation_checkpointing": False, "train_sampling_strategy": "group_by_length"},
}

# As `fit` has glibc do. It spares a CPU many page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class TimeSteps(Callback):
    """Notes when each step starts, its scored tokens and its positions, as TRL's side does."""

    def __init__(self, path: str) -> None:
        self.path, self.steps = Path(path), []

    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        scored = int((batch["targets"] != IGNORE_INDEX).sum())
        self.steps.append((time.perf_counter(), scored, batch["inputs"].numel()))

    def on_train_end(self, trainer, module) -> None:
        self.path.write_text(json.dumps(self.steps))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with `messages`.")
    parser.add_argument("--trl-python", default=sys.executable, help="A Python that has TRL.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    sides = ["fit", *TRL_SETTINGS]
    parser.add_argument("--only", nargs="+", choices=sides, default=["fit", "trl-tuned"])
    parser.add_argument("--steps", type=int, default=16, help="Each has 8 conversations.")
    parser.add_argument("--warmup", type=int, default=2, help="Steps that are not timed.")
    parser.add_argument("--held-out", type=int, default=48, help="Conversations to score.")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not 0 <= options.warmup <= options.steps - 2 or options.held_out < 2:
        parser.error("--steps must be at least 2 above --warmup, and --held-out at least 2")
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    options.precision = hardware.default_precision(options.device)
    return options


def split(options, tokenizer) -> tuple[list[dict], list[dict]]:
    """Each conversation has its `messages`, `input_ids` and `assistant_masks`."""
    usable = {}
    for line in filter(str.strip, options.data.read_text(encoding="utf-8-sig").split("\n")):
        messages = json.loads(line)["messages"]
        encoded = tokenizer.apply_chat_template(
            messages, chat_template=TEMPLATE, return_assistant_tokens_mask=True
        )
        # The two sides would cut a longer one differently. A repeat could be on both sides.
        if len(encoded["input_ids"]) <= MAX_LENGTH and any(encoded["assistant_masks"]):
            usable[json.dumps(messages)] = {"messages": messages, **encoded}
    count = options.held_out + options.steps * CONVERSATIONS_A_STEP
    if len(usable) < count:
        sys.exit(f"{options.data} has {len(usable)} usable conversations, and this needs {count}.")
    chosen = random.Random(options.seed).sample(list(usable.values()), count)
    return chosen[options.held_out :], chosen[: options.held_out]


def run(command: list, folder: Path, **environment: str) -> None:
    env = ENVIRONMENT | environment
    subprocess.run(list(map(str, command)), cwd=folder, env=env, stdout=sys.stderr, check=True)


def fit(options, folder: Path, lengths: list[int]) -> tuple[dict, list]:
    # Rows of about TRL's max_length or less, which hold a step's share of the conversations.
    share = sum(lengths) / options.steps
    rows = max(min(math.ceil(share / MAX_LENGTH), int(share / max(lengths))), 1)
    timer = {"class_path": "chat_finetune.TimeSteps", "init_args": {"path": "steps.json"}}
    # This is TRL's schedule: a straight line from the first step to 0 after the last.
    line = {"warmup_steps": 0, "decay_fraction": 1, "final_ratio": 1 / options.steps}
    settings = {
        "seed_everything": options.seed,
        "model": {
            "init_from": options.model,
            "optimizer": {"lr": options.lr, "betas": [0.9, 0.999], "weight_decay": 0},
            "schedule": {"class_path": "WarmupStableDecay", "init_args": line},
        },
        "data": {
            "train": "train.jsonl",
            "chat_template": "template.jinja",
            "val_fraction": 0,
            "seq_len": 8 * math.ceil(max(share / rows, *lengths) / 8),
            "batch_size": rows,
        },
        "trainer": {
            "max_steps": options.steps,
            "gradient_clip_val": 1.0,
            "precision": options.precision,
            "devices": 1,
            "logger": False,
            "callbacks": [timer],
        },
    }
    (folder / "fit.yaml").write_text(json.dumps(settings))
    paths = [Path(__file__).resolve().parent, ENVIRONMENT.get("PYTHONPATH")]
    run(
        [sys.executable, "-m", "lilm_lightning", "fit", "--config=fit.yaml"],
        folder,
        PYTHONPATH=os.pathsep.join(map(str, filter(None, paths))),
    )
    saved = Checkpoint.find("fit", folder / "runs")
    ours = ((name.removeprefix("model."), weight) for name, weight in saved.weights.items())
    weights = to_transformers(ours, LilmConfig(**saved.config), options.model_type)
    return dict(weights), json.loads((folder / "steps.json").read_text())


def trl(options, folder: Path, side: str) -> tuple[dict, list]:
    from safetensors.torch import load_file

    config = {
        "output_dir": side,
        "chat_template_path": "template.jinja",
        "assistant_only_loss": True,
        "learning_rate": options.lr,
        "num_train_epochs": 1,
        "seed": options.seed,
        "bf16": options.precision == "bf16-mixed",
        "use_cpu": options.device == "cpu",
        "save_strategy": "no",
        "report_to": "none",
    }
    job = {"model": options.model, "train": "train.jsonl", "config": config | TRL_SETTINGS[side]}
    script = Path(__file__).resolve().with_name("chat_finetune_trl.py")
    allocator = KEEP_FREED_MEMORY if side == "trl-tuned" else {}
    run([options.trl_python, script, json.dumps(job)], folder, **allocator)
    steps = json.loads((folder / side / "steps.json").read_text())
    return load_file(folder / side / "model.safetensors"), steps


@torch.no_grad()
def answer_losses(model, conversations: list[dict]) -> torch.Tensor:
    """Each conversation's summed loss."""
    sums = []
    for conversation in conversations:
        ids = torch.tensor([conversation["input_ids"]], device=model.device)
        before = torch.tensor(conversation["assistant_masks"][1:]).nonzero()[:, 0].to(ids.device)
        logits = model(ids, logits_to_keep=before, use_cache=False).logits[0]
        sums.append(F.cross_entropy(logits, ids[0, before + 1], reduction="sum").item())
    return torch.tensor(sums, dtype=torch.float64)


def report(options, losses: dict, steps: dict, held_out: list[dict]) -> None:
    counts = torch.tensor([sum(one["assistant_masks"]) for one in held_out])
    tokens = int(counts.sum())
    device = hardware.device_name(torch.device(options.device))
    print(f"\n{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{options.model} on {options.data.name}, {options.precision}")
    print(f"Held out: {len(held_out)} conversations, with {tokens:,} tokens in their answers\n")
    print("| side | held-out loss | steps | scored tokens | positions | scored tokens/s |")
    print("| --- " * 6 + "|")
    print(f"| before | {losses['before'].sum() / tokens:.4f} | | | | |")
    speeds = {}
    for side, log in steps.items():
        starts, scored, positions = zip(*log, strict=True)
        # From one step's start to a later one's, so loading and saving are left out.
        speeds[side] = sum(scored[options.warmup : -1]) / (starts[-1] - starts[options.warmup])
        print(
            f"| {side} | {losses[side].sum() / tokens:.4f} | {len(log)} | {sum(scored):,} "
            f"| {sum(positions):,} | {speeds[side]:,.1f} |"
        )
    for side in sorted(speeds.keys() - {"fit"}) if "fit" in speeds else ():
        gaps = losses["fit"] - losses[side]
        gap = gaps.sum() / tokens
        error = (gaps - gap * counts).std() * math.sqrt(len(gaps)) / tokens
        print(
            f"\nfit is {speeds['fit'] / speeds[side]:.2f} times as fast as {side}. Its loss "
            f"differs by {gap:+.4f}, with a standard error of {error:.4f} over conversations."
        )


def main() -> None:
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    options = parse()
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    train, held_out = split(options, PreTrainedTokenizerFast.from_pretrained(options.model))
    judge = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    judge, options.model_type = judge.to(options.device).eval(), judge.config.model_type
    losses, steps = {"before": answer_losses(judge, held_out)}, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "template.jinja").write_text(TEMPLATE)
        lines = (json.dumps({"messages": one["messages"]}) + "\n" for one in train)
        (folder / "train.jsonl").write_text("".join(lines))
        lengths = [len(one["input_ids"]) for one in train]
        for side in options.only:
            weights, steps[side] = (
                fit(options, folder, lengths) if side == "fit" else trl(options, folder, side)
            )
            with torch.no_grad():
                for name, parameter in judge.named_parameters():
                    parameter.copy_(weights[name])
            losses[side] = answer_losses(judge, held_out)
    report(options, losses, steps, held_out)


if __name__ == "__main__":
    main()
