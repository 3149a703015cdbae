"""Find the prompt with which a model is asked for an answer, and the reply that it should write.

The text of a whole conversation shows neither. Qwen3's template drops the reasoning of earlier
answers, Mistral's moves the system message to the last question, and DeepSeek's opens `<think>` in
a prompt but not before an answer. So the conversation is rendered up to each answer.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from lilm_lightning.data.read.messages import REASONING_KEYS, Message
from lilm_lightning.data.tokens.chat_template import ChatTemplate, TemplateFault

_OPEN_REASONING = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>(\s*)\Z")


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count how far two sequences of one type agree from their start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_right(lengths, False, key=lambda length: one[:length] != other[:length])


def prompt_and_reply(
    template: ChatTemplate, turns: list[Message], tools: list[Message], whole: str
) -> tuple[str, str]:
    """Return both texts for the last of `turns`, which render as `whole`.

    The reply ends with its stop token.
    """
    *before, answer = turns
    if before:
        prompt = template.render(before, tools, True)
    else:
        prompt = split_at_answer(template, turns, tools)[0]
    rest = whole[len(prompt) :]
    fits_prompt = whole.startswith(prompt)
    if not fits_prompt:
        header, rest = split_at_answer(template, turns, tools, prompt)
        cue = prompt[shared_length(prompt, template.render(before, tools)) :]
        fits_prompt = header.endswith(cue)
    reply = _until_stop(template, rest, len(turns))

    # The reasoning is in a field of its own, or inside the text.
    inline, _, said = answer["content"].rpartition("</think>")
    thought = "".join(answer.get(key, "") for key in REASONING_KEYS)
    thought += inline.partition("</think>")[0].rpartition("<think>")[2]
    if thought.strip() and prompt.rstrip().endswith("</think>"):
        raise _no_room_for_reasoning(len(turns))
    opened = _OPEN_REASONING.search(prompt[-64:])
    if opened:
        inside, closed, _ = reply.partition(f"</{opened[1]}>")
        is_closed_once = bool(closed) and f"<{opened[1]}>" not in inside
        fits_prompt = fits_prompt and is_closed_once and _holds(inside, [thought])

    if not (fits_prompt and _holds(reply, [thought, said])):
        # The template cannot write the reply that this prompt calls for, so it is done here.
        if opened:
            tag, gap = opened.groups()
            reasoning = f"{thought.strip()}{gap}</{tag}>{gap}{gap}"
        elif not thought.strip():
            reasoning = ""
        elif template.reasoning_key in REASONING_KEYS:
            raise _no_room_for_reasoning(len(turns))
        else:
            reasoning = f"<think>\n{thought.strip()}\n</think>\n\n"
        plain = {key: value for key, value in answer.items() if key not in REASONING_KEYS}
        plain["content"] = said.lstrip() if inline else said
        rest = split_at_answer(template, [*before, plain], tools, prompt)[1]
        reply = reasoning + _until_stop(template, rest, len(turns))
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    if not _holds(reply, [said, *names]):
        raise TemplateFault(f"it does not put all of message {len(turns)} before its stop token")
    return prompt, reply


def split_at_answer(
    template: ChatTemplate, turns: list[Message], tools: Any, prompt: str = "", number: int = -1
) -> tuple[str, str]:
    """Render the turns, and split the text where it would differ with another answer there."""
    header = whole = template.render(turns, tools)
    for letter in "ab":
        others = list(turns)
        others[number] = {"role": "assistant", "content": letter}
        header = header[: shared_length(header, template.render(others, tools))]
    # Mistral's puts a space before an answer but not after a prompt, so the model must.
    header = header if prompt.endswith(" ") else header.rstrip(" ")
    return header, whole[len(header) :]


def _until_stop(template: ChatTemplate, text: str, number: int) -> str:
    ends = [text.index(stop) + len(stop) for stop in template.stop_tokens if stop in text]
    if not ends:
        raise TemplateFault(f"it does not end message {number} with a stop token")
    return text[: min(ends)]


def _holds(text: str, parts: list[str]) -> bool:
    """Say whether all the parts are in the text, but for white space, which templates trim."""
    return all(part in text or "".join(part.split()) in "".join(text.split()) for part in parts)


def _no_room_for_reasoning(number: int) -> TemplateFault:
    return TemplateFault(
        f"it has no room for the reasoning of message {number}. If reasoning is off, turn it on in "
        "data.chat_template_kwargs or in the record's, as with {enable_thinking: true}"
    )
