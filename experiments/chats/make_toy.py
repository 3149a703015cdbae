"""Writes toy.jsonl beside this file: everyday facts, each asked in several ways.

The facts and the sentences were written by a language model for this project, and this script
combines them. Run it again after you add your own.
"""

import json
import random
from pathlib import Path

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
#: For each kind of fact: the questions, the answer, and the pairs that fill in their {a} and {b}.
FACTS = [
    (
        "What is the capital of {a}?|Name the capital of {a}.|Which city is the capital of {a}?",
        "The capital of {a} is {b}.",
        "France Paris, Italy Rome, Spain Madrid, Japan Tokyo, Egypt Cairo, Peru Lima, "
        "Kenya Nairobi, Norway Oslo, Canada Ottawa, Greece Athens, Poland Warsaw, Cuba Havana",
    ),
    (
        "What is the opposite of {a}?|Give me the opposite of {a}.|Name the opposite of {a}.",
        "The opposite of {a} is {b}.",
        "hot cold, big small, fast slow, up down, open closed, early late, full empty, "
        "wet dry, true false, first last, high low, old new",
    ),
    (
        "What does a {a} say?|What sound does a {a} make?|How does a {a} sound?",
        "A {a} says {b}.",
        "cow moo, cat meow, dog woof, duck quack, sheep baa, pig oink, horse neigh, frog ribbit",
    ),
    (
        "What colour is {a}?|Name the colour of {a}.|Which colour is {a}?",
        "The colour of {a} is {b}.",
        "grass green, snow white, coal black, blood red, butter yellow, ash grey",
    ),
    (
        "What day comes after {a}?|Which day follows {a}?|Name the day after {a}.",
        "{b} comes after {a}.",
        ", ".join(map(" ".join, zip(DAYS, DAYS[1:] + DAYS[:1], strict=True))),
    ),
]
SMALL_TALK = {
    "Hello!|Hi!|Hey!|Good morning!": "Hello! Ask me about a capital, an opposite or an animal.",
    "Who are you?|What are you?|What is your name?": "I am a toy model, trained with lilm.",
    "What can you do?|What do you know?": "I know some capitals, opposites, animals and colours.",
    "Thank you!|Thanks!": "You are welcome.",
    "Goodbye!|Bye!": "Goodbye!",
}
OPENINGS = ["", "", "", "Tell me. ", "A question: ", "Please help. "]


def exchanges() -> list[tuple[str, str]]:
    found = [(ask, answer) for asks, answer in SMALL_TALK.items() for ask in asks.split("|")] * 2
    for asks, answer, pairs in FACTS:
        for a, b in map(str.split, pairs.split(", ")):
            found += [(ask.format(a=a), answer.format(a=a, b=b)) for ask in asks.split("|")]
    return found


def conversations() -> list[str]:
    draw, every, lines = random.Random(0), exchanges(), []
    for first in every * 4:
        messages = []
        for ask, answer in [first, *draw.choices(every, k=draw.choice([0, 0, 1, 2]))]:
            ask = draw.choice(OPENINGS) + ask if len(ask) > 18 else ask
            messages += [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": messages}, separators=(",", ":")) + "\n")
    return list(dict.fromkeys(lines))


if __name__ == "__main__":
    Path(__file__).with_name("toy.jsonl").write_text("".join(conversations()), newline="\n")
