"""Writes the three tables beside this file: python -m experiments.tool_calls.make_data

The templates were written by a language model for this project, and this script fills them in.
No sentence is in two tables, but all tables draw on the same templates.
"""

import json
import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from experiments.tool_calls.checker import NUMBER_WORDS, TOOLS, VALUES

TEMPLATES = {
    "set_timer": [
        "set a timer for {amount} {unit}",
        "count down {amount} {unit}",
        "ping me in {amount} {unit}",
        "the bread needs {amount} {unit} more",
        "tell me when {amount} {unit} are up",
        "give me {amount} {unit} on the clock",
    ],
    "set_alarm": [
        "set an alarm for {hour} {day}",
        "wake me at {hour} {day}",
        "I must be up by {hour} {day}",
        "{day} I get up at {hour}",
        "don't let me sleep past {hour} {day}",
        "ring {day} at {hour} o'clock",
    ],
    "get_weather": [
        "get the weather in {city} {day}",
        "check if it rains in {city} {day}",
        "I fly to {city} {day} and may need a coat",
        "tell me how hot {city} gets {day}",
        "{day} I want the forecast for {city}",
        "see whether {city} is sunny {day}",
    ],
    "set_light": [
        "set the {room} light to {colour}",
        "make the {room} {colour}",
        "I want {colour} lamps in the {room}",
        "let the {room} glow {colour}",
        "switch to {colour} in the {room}",
        "{colour} would suit the {room} now",
    ],
    "set_heating": [
        "set the {room} heating to {degrees}",
        "make the {room} {degrees} degrees",
        "I want {degrees} degrees in the {room}",
        "the {room} is freezing, go up to {degrees}",
        "cool the {room} down to {degrees}",
        "keep it at {degrees} in the {room}",
    ],
    "send_money": [
        "send {amount} euros to {contact}",
        "pay {contact} {amount} euros",
        "I owe {contact} {amount} for lunch",
        "{contact} gets {amount} euros from me",
        "transfer {amount} to {contact}",
        "settle the {amount} that {contact} lent me",
    ],
    "add_to_list": [
        "add {amount} {item} to the list",
        "we need {amount} {item}",
        "we are out of {item}, get {amount}",
        "remind me to buy {amount} {item}",
        "put down {item}, {amount} of them",
        "the recipe takes {amount} {item}",
    ],
    "book_meeting": [
        "book a meeting with {contact} {day} at {hour}",
        "I see {contact} at {hour} {day}",
        "{contact} comes by {day} at {hour}",
        "keep {hour} o'clock free for {contact} {day}",
        "{day} at {hour} I talk to {contact}",
        "invite {contact} for {hour} {day}",
    ],
}
OPENINGS = ["", "", "hey, ", "okay, ", "listen, ", "oh, "]
ENDINGS = [".", ".", "", ", please.", ", thanks."]


def spoken(name: str, value: str | int, draw: random.Random) -> str:
    if name == "day" and value not in ("today", "tomorrow"):
        return f"on {value}"
    if value in range(len(NUMBER_WORDS)) and draw.random() < 0.5:
        return NUMBER_WORDS[value]
    return str(value)


def examples() -> Iterator[dict[str, str]]:
    """Yield sentences with their calls, for each tool in turn. None comes twice in any form."""
    draw, seen = random.Random(0), set()
    for tool in cycle(TOOLS):
        while True:
            template = draw.choice(TEMPLATES[tool])
            arguments = {name: draw.choice(VALUES[name]) for name in TOOLS[tool]}
            if (key := (template, *arguments.values())) not in seen:
                break
        seen.add(key)
        words = {name: spoken(name, value, draw) for name, value in arguments.items()}
        sentence = draw.choice(OPENINGS) + template.format(**words) + draw.choice(ENDINGS)
        call = json.dumps({"name": tool, "arguments": arguments})
        yield {"prompt": sentence[0].upper() + sentence[1:], "completion": call}


def tables() -> dict[str, str]:
    rows = examples()
    found = {
        "held-out.jsonl": list(islice(rows, 200)),
        "labelled.jsonl": list(islice(rows, 64)),
        "unlabelled.jsonl": [{"prompt": row["prompt"]} for row in islice(rows, 400)],
    }
    return {name: "".join(json.dumps(row) + "\n" for row in table) for name, table in found.items()}


if __name__ == "__main__":
    for name, text in tables().items():
        Path(__file__).with_name(name).write_text(text, newline="\n")
