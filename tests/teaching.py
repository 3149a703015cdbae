"""Pairs, prompts, a reward and a teacher, for a task that a tiny model can learn."""

import json
from pathlib import Path

from tests.processes import lightning
from tests.scorers import TEMPLATE, capitals, write_rows
from tests.texts import tiny_experiment

REWARDS = """\
import json

def letters(answer, record):
    return answer.count(record["letter"]) - 0.1 * len(answer)

def vowels(answer, record):
    return sum(map(answer.lower().count, "aeiou")) + len(answer.encode()) / 7

def noted(answer, record):
    with open("noted.jsonl", "a") as file:
        file.write(json.dumps([answer, record, record.expected]) + "\\n")
    return len(answer.encode())

def flat(answer, record):
    return 1

def brittle(answer, record):
    return [1 / 0 if record["number"] % 3 == 0 else 2.0, float("nan")][record["number"] % 3 == 1]

def broken(answer, record):
    return record["missing"]
"""


def pairs(count, seed=0):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "x" * (1 + n % 3)}
        for n, row in enumerate(capitals(count, seed))
    ]


def prompts(count, seed=0):
    return [{k: v for k, v in row.items() if k != "completion"} for row in capitals(count, seed)]


def teaching_experiment(more=""):
    """The flags of a tiny run with a terse template, and the files that objectives need."""
    Path("rewards.py").write_text(REWARDS)
    Path("plain.jinja").write_text(TEMPLATE)
    write_rows("capitals.jsonl", capitals(120))
    write_rows("pairs.jsonl", pairs(120))
    write_rows("prompts.jsonl", prompts(120))
    return [tiny_experiment(more), "--data.chat_template=plain.jinja", "--data.seq_len=48"]


def train_teacher(*flags):
    wider = ["--model.config.n_embd=16", "--name=teacher", "--seed_everything=7"]
    lightning("fit", *flags, *wider)


def objective(kind, key="model.objective", **arguments):
    return f"--{key}={json.dumps({'class_path': kind, 'init_args': arguments})}"


#: For each objective: its source, its class and its arguments.
OBJECTIVES = {
    "distill": ("b.jsonl", "Distill", {"teacher": "teacher"}),
    "on_policy": (
        "capitals.jsonl",
        "Distill",
        {"teacher": "teacher", "on_policy": True, "max_new_tokens": 5},
    ),
    "dpo": ("pairs.jsonl", "DPO", {"beta": 0.5}),
    "grpo": (
        "prompts.jsonl",
        "GRPO",
        {"reward": "rewards.vowels", "group_size": 3, "max_new_tokens": 5, "beta": 0.1},
    ),
}


def objective_flags(name, stage=""):
    source, kind, arguments = OBJECTIVES[name]
    prefix = f"stages.{stage}." if stage else ""
    named = objective(kind, f"{prefix}model.objective", **arguments)
    return [f"--{prefix}data.train={source}", named]
