"""Asking llama.cpp's own programs what they make of a GGUF file."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor

TOKENIZE, RESULTS = "llama-tokenize", "llama-results"
#: Its default cache is float16, which would cost three digits. A GPU rounds more as well.
IN_FLOAT32 = ("--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--device", "none")
_SECONDS = 600


class Failure(Exception):
    pass


def token_ids(model: Path, text: str, *, control_tokens: bool = False) -> list[int]:
    """Tokenize a text. With `control_tokens`, their spellings count, as in a chat template."""
    flags = ["--stdin", "--ids", "--no-escape", *([] if control_tokens else ["--no-parse-special"])]
    printed = _run(TOKENIZE, "--model", str(model), *flags, stdin=text.encode())
    if not (found := re.search(r"^\[[\d, ]*\]", printed, re.MULTILINE)):
        raise Failure(f"{TOKENIZE} printed no token ids")
    return list(json.loads(found[0]))


def logits(model: Path, text: str, context: int) -> tuple[list[int], Tensor]:
    """Give the text's tokens and their logits. It can abort unless they are a multiple of four."""
    with tempfile.TemporaryDirectory() as scratch:
        results = str(Path(scratch, "results.gguf"))
        flags = ["--ctx-size", str(context), "--threads", str(torch.get_num_threads()), *IN_FLOAT32]
        _run(RESULTS, "--model", str(model), "--no-escape", "-p", text, "-o", results, *flags)
        found = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(results).tensors}
    return found["tokens"].tolist(), found["logits"].view(len(found["tokens"]), -1)


def _run(*command: str, stdin: bytes = b"") -> str:
    # These would act as flags.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, env=environment, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"{command[0]} did not run: {type(error).__name__}") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
        causes = (line for line in lines if re.search(r"error|assert", line, re.IGNORECASE))
        raise Failure(f"{command[0]} failed: {next(causes, lines[-1]).strip()[:300]}")
    return done.stdout.decode(errors="replace")
