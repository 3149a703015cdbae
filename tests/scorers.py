"""A task that a tiny model can learn, and a user's scorers for it."""

import json
import random
from pathlib import Path

from tests.texts import tiny_experiment

SCORERS = """\
import json, os, signal, time
from pathlib import Path

def first_letter(answer, record):
    return answer[:1] == record["letter"]

def noted(answer, record):
    with open("noted.jsonl", "a") as file:
        file.write(json.dumps([answer, record, record.expected]) + "\\n")
    record.clear()
    return 1

def scripted(answer, record):
    "Gives each validation the next of the numbers in a file. It takes evaluate.limit 1."
    first, *rest = Path("script").read_text().split()
    Path("script").write_text(" ".join(rest))
    return float(first)

def distance(answer, record):
    return scripted(answer, record)

distance.higher_is_better = False

def picky(answer, record):
    return 1 / (record["number"] % 2)

def asking(answer, record):
    raise OSError("https://judge.example/v1?key=" + os.environ["JUDGE"])

def gap(answer, record):
    return picky(answer, record)

gap.higher_is_better = False

def silent(answer, record):
    pass

def fatal(answer, record):
    deadline = time.time() + 20
    while not list(Path("runs").rglob("*.ckpt")) and time.time() < deadline:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)

def loss(answer, record):
    return 0

def lonely(answer):
    return 0
"""
TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def capitals(count, seed=0):
    """Rows whose answer is the last letter of the question in capitals, twice."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        letter = draw.choice("abcd")
        asked = {"prompt": f"{seed}.{number} {letter}", "completion": 2 * letter.upper()}
        rows.append(asked | {"letter": letter.upper(), "number": number})
    return rows


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def answering_experiment(more=""):
    """The flags of a run on `capitals`, with mine.py beside it."""
    Path("mine.py").write_text(SCORERS)
    Path("plain.jinja").write_text(TEMPLATE)
    data = [
        f"--data.train={write_rows('capitals.jsonl', capitals(200))}",
        "--data.val_fraction=0.1",
    ]
    return [tiny_experiment(more), *data, "--data.chat_template=plain.jinja"]


def answer_table(run, split="val"):
    """The rows of the newest table of answers."""
    table = json.loads(max(run.glob(f"artifacts/tables/answers-{split}-*.json")).read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
