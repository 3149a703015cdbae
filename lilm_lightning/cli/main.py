"""The `lightning` command: it finds the subcommand, and reports errors without their secrets.

Nothing heavy is imported here, nor for a subcommand's help.
"""

import os
import re
import sys
import traceback
from importlib import import_module
from importlib.metadata import version

from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

COMMANDS = {
    "init": "Copy the shipped experiments into the current folder.",
    "fit": "Train a model, or continue a run.",
    "validate": "Score a checkpoint on the validation text.",
    "test": "Score a checkpoint on the test text.",
    "prepare": "Tokenize an experiment's data ahead of time.",
    "plan": "Print what an experiment will cost, without training.",
    "inspect": "Print the text of a step's batch.",
    "sweep": "Run a study: several variants of an experiment, over several seeds.",
    "compare": "Say which variants or runs are better, and how sure that is.",
    "reproduce": "Train a run again from its record, and say how near it came.",
    "generate": "Continue a prompt with a trained model.",
    "chat": "Talk to a model that was trained on conversations.",
    "evaluate": "Score a trained model with lm-evaluation-harness.",
    "export": "Write a trained model as a Hugging Face folder or a GGUF file.",
    "sync": "Send run folders to MLflow.",
}

_NO_MEMORY = "can't allocate memory|(CUDA|MPS backend) out of memory"
_LESS_MEMORY = (
    "Use smaller batches: data.micro_batch_size in an experiment, where it changes no result. "
    "`lightning plan` estimates the memory."
)


def _overview() -> str:
    return "\n".join(
        [
            "usage: lightning [--help] [--version] COMMAND ...\n",
            "Pretrain small language models, and learn from the runs.\n",
            *(f"  {name:<10}{text}" for name, text in COMMANDS.items()),
            "\n`lightning COMMAND --help` lists a command's settings.",
        ]
    )


def _run(name: str = "--help", *words: str) -> int:
    if name in ("-h", "--help", "--version"):
        print(version("lilm-lightning") if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        hint = suggestion(name, COMMANDS) or "`lightning --help` lists the commands."
        raise UserError(f"There is no command {name}.\n{hint}")
    from lilm_lightning.cli import flags

    with heavy_imports():
        command = import_module(f"lilm_lightning.cli.{name}").command
    return flags.call(name, command, list(words))


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return _run(*(sys.argv[1:] if arguments is None else arguments))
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
    except Exception as error:
        if isinstance(error, MemoryError) or re.search(_NO_MEMORY, str(error)):
            detail = redact(str(error))[:300]
            print(f"error: The memory ran out. {detail}\n{_LESS_MEMORY}", file=sys.stderr)
            return 1
        print(redact(traceback.format_exc()), file=sys.stderr, end="")
        return 1
