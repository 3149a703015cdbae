"""Finds the command. Only then is anything heavy imported."""

import argparse
import atexit
import gc
import os
import sys
import traceback
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

COMMANDS = {
    "init": "Copy the shipped experiments into the current folder.",
    "fit": "Train a model, or continue a run.",
    "validate": "Score a checkpoint on the validation text.",
    "test": "Score a checkpoint on the test text.",
    "prepare": "Tokenize an experiment's data ahead of time.",
    "plan": "Print what an experiment will cost, without training.",
    "sweep": "Run a study: several variants of an experiment, over several seeds.",
    "compare": "Say which variants or runs are better, and how sure that is.",
    "generate": "Continue a prompt with a trained model.",
    "evaluate": "Score a trained model with lm-evaluation-harness.",
    "export": "Write a trained model as a Hugging Face folder.",
    "sync": "Send run folders to MLflow.",
}


def _load(command: str) -> ModuleType:
    # torch and Lightning import millions of objects that never die. Sparing the collector from
    # scanning them saves a quarter of the start-up, and pauses in training.
    gc.disable()
    try:
        return import_module(f"lilm_lightning.cli.{command}")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report leaks at the exit.


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="lightning",
        description="Pretrain small language models, and learn from the runs.",
        epilog="`lightning COMMAND --help` lists a command's settings.",
    )
    parser.add_argument("--version", action="version", version=version("lilm-lightning"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        code: int = _load(command).run(arguments[1:])
    except UserError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Whoever read the output has had enough. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        print(redact(traceback.format_exc()), file=sys.stderr, end="")
        return 1
    return code
