"""Decoding at full size in llama.cpp at Q8_0, beside `lightning generate` in float32.

    python benchmarks/gguf_decode.py

It needs llama-bench on the PATH. The two take turns, each with the same context and threads, and
only the decoding is timed. The weights are random, which makes no difference to the speed. It also
gives the file's size, and the most memory that this process held until the file was written.
"""

# ruff: noqa: E402
import os

# Importing lilm_lightning sets OpenMP's waiting. llama.cpp is to start as it would from a shell.
ENVIRONMENT = dict(os.environ)

# isort: split
import argparse
import json
import resource
import statistics
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import tokenizers
import torch

from lilm_lightning.checkpoints.averaging import Average
from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from lilm_lightning.hardware import device_name
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.decoding import TokenRow, decode
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.export.to_gguf import export_gguf

TARGET = 3


def tokenizer_of_size(size: int) -> Tokenizer:
    spec = json.loads(ByteTokenizer().to_json())
    spec["model"]["vocab"] |= {f"word{index}": index for index in range(257, size)}
    spec["model"]["vocab"]["<|endoftext|>"] = 256
    definition = tokenizers.Tokenizer.from_str(json.dumps(spec)).to_str()
    return HuggingFaceTokenizer(definition, "<|endoftext|>")


def our_speed(model: LilmModel, context: int, tokens: int) -> float:
    size = model.config.vocab_size
    row = TokenRow(torch.randint(size, (context,)).tolist(), room=3 + tokens)
    stream = decode(model, [row], Sampling(0))
    for _ in range(3):  # The context, and two tokens to warm up.
        next(stream)
    start = time.perf_counter()
    for _ in range(tokens):
        next(stream)
    return tokens / (time.perf_counter() - start)


def their_speed(file: Path, context: int, tokens: int) -> float:
    flags = {"-m": file, "-d": context, "-p": 0, "-n": tokens, "-t": torch.get_num_threads()}
    flags |= {"-ngl": 0, "-r": 1, "-o": "json"}
    command = ["llama-bench", *(str(word) for flag in flags.items() for word in flag)]
    done = subprocess.run(command, capture_output=True, check=True, env=ENVIRONMENT)
    (result,) = json.loads(done.stdout)
    return result["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", type=json.loads, default={}, help="model.config, as JSON.")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5, help="Turns for each contender.")
    parser.add_argument("--tokens", type=int, default=64, help="Tokens in a turn.")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = LilmConfig(**options.config)
    model = LilmModel(config).eval()
    checkpoint = Checkpoint(Path("random.ckpt"), 0, asdict(config), config.max_seq_len, 1)
    trained = TrainedModel(model, tokenizer_of_size(config.vocab_size), Average(checkpoint, (0,)))
    own_bytes = sum(weight.nbytes for weight in model.parameters())
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        print(*export_gguf(trained, file, "q8_0"), sep="\n")
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"float32 weights {own_bytes / 1e6:,.0f} MB, Q8_0 {file.stat().st_size / 1e6:,.0f} MB"
        )
        print(f"peak memory {peak / 1e6:,.0f} MB, or {peak / own_bytes:.2f} times the weights")
        sizes = options.context, options.tokens
        turns = [
            (our_speed(model, *sizes), their_speed(file, *sizes)) for _ in range(options.rounds)
        ]

    print(f"{device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads")
    print(f"{options.context} tokens of context, then {options.rounds} turns of {options.tokens}")
    for name, rates in zip(
        ("lilm, float32", "llama.cpp, Q8_0"), zip(*turns, strict=True), strict=True
    ):
        print(f"{name}: {statistics.median(rates):6.1f} tokens/s")
    ratios = [theirs / ours for ours, theirs in turns]
    ratio = statistics.median(ratios)
    print(
        f"llama.cpp / lilm: {ratio:.2f} (turns from {min(ratios):.2f} to {max(ratios):.2f}); "
        f"the target of {TARGET} is {'met' if ratio >= TARGET else 'missed'}"
    )


if __name__ == "__main__":
    main()
