"""Conversations in which no message occurs twice, and what rows of their bytes hold."""

import json
import random
from itertools import groupby
from pathlib import Path

from tests.texts import random_documents

#: ChatML's control tokens, after the bytes and the end of text.
START, END = 257, 258


def random_dialogues(count, seed=0, most_turns=2, most_words=4):
    """Each is a list of questions and answers in turn."""
    draw = random.Random(f"dialogues {seed}")

    def message():
        return random_documents(1, draw.random(), draw.randint(2, most_words))[0].strip()

    return [[message() for _ in range(2 * draw.randint(1, most_turns))] for _ in range(count)]


def write_dialogues(name, dialogues):
    def record(texts):
        roles = ("user", "assistant") * len(texts)
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    Path(name).write_text("".join(json.dumps(record(texts)) + "\n" for texts in dialogues))
    return name


def chatml(texts):
    """The ids up to the last answer's end, and whether each is scored."""
    ids, scored = [], []
    for number, text in enumerate(texts):
        role = "assistant" if number % 2 else "user"
        header, body = [*b"\n" * bool(number), START, *f"{role}\n".encode()], [*text.encode(), END]
        ids += header + body
        scored += [False] * len(header) + [role == "assistant"] * len(body)
    return ids, scored


def answer_tokens(dialogues):
    return sum(len(answer) + 1 for texts in dialogues for answer in texts[1::2])


def segments(batch):
    """The inputs and the targets of each document of a batch that has a target."""
    rows = (batch[key].tolist() for key in ("documents", "inputs", "targets"))
    for row in zip(*rows, strict=True):
        for _, run in groupby(zip(*row, strict=True), lambda token: token[0]):
            _, inputs, targets = zip(*run, strict=True)
            if max(targets) >= 0:
                yield inputs, targets


def as_segment(texts):
    ids, scored = chatml(texts)
    targets = (token if wanted else -100 for token, wanted in zip(ids, scored, strict=True))
    return tuple(ids[:-1]), tuple(targets)[1:]
