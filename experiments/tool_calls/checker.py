"""The tools of a made-up home assistant, and a reward that needs no right answer."""

import json
import re

_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve"
NUMBER_WORDS = _COUNTING.split()
_WORDS = {
    "unit": "seconds minutes hours",
    "day": "today tomorrow Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "city": "Paris Rome Madrid Tokyo Cairo Lima Nairobi Oslo Athens Warsaw Dublin Seoul",
    "room": "kitchen bedroom bathroom hall office garage attic cellar nursery",
    "colour": "red green blue white yellow orange purple pink",
    "contact": "Anna Ben Carlos Dana Emil Fatima Grace Hiro Ivan Julia Kofi Lena",
    "item": "apples eggs lemons onions bananas carrots batteries candles bagels",
}
#: What each argument may be.
VALUES = {"amount": range(2, 100), "degrees": range(15, 26), "hour": range(2, 13)}
VALUES |= {name: words.split() for name, words in _WORDS.items()}
TOOLS = {
    "set_timer": ["amount", "unit"],
    "set_alarm": ["hour", "day"],
    "get_weather": ["city", "day"],
    "set_light": ["room", "colour"],
    "set_heating": ["room", "degrees"],
    "send_money": ["contact", "amount"],
    "add_to_list": ["item", "amount"],
    "book_meeting": ["contact", "day", "hour"],
}


def mentioned(sentence: str) -> set[str | int]:
    """Find the numbers in a sentence, and the words that some argument takes."""
    words = re.findall(r"[A-Za-z]+|[0-9]+", sentence)
    words += [word.lower() for word in words]  # The first has a capital.
    numbers = {int(word) for word in words if word.isdigit()}
    numbers |= {NUMBER_WORDS.index(word) for word in words if word in NUMBER_WORDS}
    return numbers | {word for word in words if any(word in known for known in VALUES.values())}


def reward(answer: str, record: dict) -> float:
    """Give 1 for a call that would run, and whose values are those that the sentence mentions."""
    try:
        call = json.loads(answer)
        arguments = call["arguments"]
        return (
            set(call) == {"name", "arguments"}
            and set(arguments) == set(TOOLS[call["name"]])
            and all(arguments[name] in VALUES[name] for name in arguments)
            and set(arguments.values()) == mentioned(record["prompt"])
        )
    except (ValueError, TypeError, KeyError):
        return 0
