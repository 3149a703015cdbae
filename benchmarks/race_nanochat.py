"""Trains nanochat's model with its optimizer and schedules on the race's tokens.

nanochat is loaded from a checkout. Its own script reads only its own data, so this is the loop.
"""

import argparse
import itertools
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

CONTEXT, BATCH, WIDTH, DEPTH = 256, 16, 128, 4
# The defaults of nanochat's base_train.py, before it scales them to the batch.
RATES = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
WARMUP_STEPS, DECAY_SHARE, FINAL_RATIO = 40, 0.65, 0.05


def windows(path: Path) -> tuple[Tensor, Tensor]:
    """Inputs and targets in which each token is scored once. nanochat ignores a target of -1."""
    ids = torch.from_numpy(np.fromfile(path, dtype=np.uint16).astype(np.int64))
    padding = (0, -(len(ids) - 1) % CONTEXT)
    inputs = torch.nn.functional.pad(ids[:-1], padding)
    targets = torch.nn.functional.pad(ids[1:], padding, value=-1)
    return inputs.view(-1, CONTEXT), targets.view(-1, CONTEXT)


def follow_schedules(optimizer: Any, step: int, steps: int, weight_decay: float) -> None:
    decayed = max(0.0, 1 - (steps - step) / round(DECAY_SHARE * steps))
    rate = min((step + 1) / WARMUP_STEPS, 1 - decayed * (1 - FINAL_RATIO))
    momentum = np.interp(step, (0, 400), (0.85, 0.97)) if step < 400 else 0.97 - 0.07 * decayed
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * rate
        if group["kind"] == "muon":
            group["momentum"] = float(momentum)
            group["weight_decay"] = weight_decay * (1 + math.cos(math.pi * step / steps)) / 2


def train(
    model: Any, data: Path, steps: int, seed: int, rates: dict[str, float], weight_decay: float
) -> dict[str, float]:
    torch.manual_seed(seed)
    model.init_weights()
    optimizer = model.setup_optimizer(**rates, weight_decay=weight_decay)
    inputs, targets = windows(data / "train.bin")
    passes = math.ceil(steps * BATCH / len(inputs))
    order = torch.cat([torch.randperm(len(inputs)) for _ in range(passes)])
    started = time.perf_counter()
    for step, rows in enumerate(order.split(BATCH)[:steps]):
        model(inputs[rows], targets[rows]).backward()
        follow_schedules(optimizer, step, steps, weight_decay)
        optimizer.step()
        model.zero_grad()
        if step == 0:
            compiled = time.perf_counter()
    seconds = (time.perf_counter() - compiled) * steps / (steps - 1)

    inputs, targets = windows(data / "val.bin")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        batches = zip(inputs.split(BATCH), targets.split(BATCH), strict=True)
        total = sum(float(model(*batch, loss_reduction="sum")) for batch in batches)
    return {
        "loss": round(total / int((targets >= 0).sum()), 4),
        "seconds": round(seconds, 1),
        "seconds_to_compile": round(compiled - started, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanochat", help="A checkout.")
    parser.add_argument("data", type=Path, help="What race_data.py made.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--rates", type=float, nargs="+", default=[1], help="Times its own.")
    parser.add_argument("--matrix-rates", type=float, nargs="+", default=[1], help="Times that.")
    parser.add_argument("--weight-decays", type=float, nargs="+", default=[0.28])
    parser.add_argument("--heads", type=int, default=1, help="Its own heads are 128 wide.")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()

    os.environ["NANOCHAT_DTYPE"] = options.dtype
    sys.path.insert(0, options.nanochat)
    from nanochat import optim
    from nanochat.gpt import GPT, GPTConfig

    tokenizer = json.loads((options.data / "tokenizer.json").read_text(encoding="utf-8"))
    vocab_size = len(tokenizer["model"]["vocab"])
    model = GPT(GPTConfig(CONTEXT, vocab_size, DEPTH, options.heads, options.heads, WIDTH, "L"))
    model.compile(dynamic=False)
    # On the CPU, torch 2.13 fails to compile its Muon for some shapes. Those then run uncompiled.
    torch._dynamo.config.suppress_errors = True
    optim.muon_step_fused = torch.compile(optim.muon_step_fused.__wrapped__, dynamic=False)
    parameters = sum(weight.numel() for weight in model.parameters())
    print(f"{parameters:,} parameters, {model.estimate_flops():,} FLOPs a token")
    settings = options.rates, options.matrix_rates, options.weight_decays, options.seeds
    for rate, matrix_rate, weight_decay, seed in itertools.product(*settings):
        rates = {name: value * rate for name, value in RATES.items()}
        rates["matrix_lr"] *= matrix_rate
        result = train(model, options.data, options.steps, seed, rates, weight_decay)
        tried = {"rate": rate, "matrix_rate": matrix_rate, "weight_decay": weight_decay}
        print(json.dumps({**tried, "seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()
