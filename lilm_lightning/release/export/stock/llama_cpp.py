"""Asking llama.cpp's own programs what they make of a GGUF file."""

import json
import os
import re
import shutil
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
# On a busy machine, one failure in ten exits before its logging thread has written the cause.
_TRIES = 8


class Failure(Exception):
    pass


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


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
    for _ in range(_TRIES):
        done = _run_once(command, stdin)
        if not done.returncode:
            return done.stdout.decode(errors="replace")
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
        telling = [line for line in lines if re.search(r"error|assert", line, re.IGNORECASE)]
        if telling or done.returncode != 1:
            break
    raise Failure(f"{command[0]} failed: {(telling or lines[-1:])[0].strip()[:300]}")


def _run_once(command: tuple[str, ...], stdin: bytes) -> subprocess.CompletedProcess[bytes]:
    # These would act as flags.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, env=environment, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"{command[0]} did not run: {type(error).__name__}") from error
