"""A chat template: the Jinja that lays a conversation out as text, and its control tokens."""

import json
import re
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lilm_lightning.data.read.messages import REASONING_KEYS, without_nulls
from lilm_lightning.errors import UserError

CHATML = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') }}
    {{- 'You can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson }}{{ '\n' }}
    {%- endfor %}
    {{- '</tools>\nTo call one, write:\n<tool_call>\n' }}
    {{- '{"name": NAME, "arguments": ARGUMENTS}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'tool' %}
        {{- '<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- elif message.content %}
        {{- message.content }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' }}{{ call.function.name | tojson }}{{ ', "arguments": ' }}
        {%- if call.function.arguments is string %}
            {{- call.function.arguments }}
        {%- else %}
            {{- call.function.arguments | tojson }}
        {%- endif %}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()

# Tokens must not change from day to day. This is the date that Llama's templates fall back on.
TODAY = datetime(2024, 7, 26)
_NO_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class TemplateFault(Exception):
    """The template is broken, or does not accept a conversation."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    #: What it may refer to by name, such as `bos_token`.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The tokens that only the template writes. The same characters in a message stay text.
    control_tokens: Sequence[str] = ()
    #: Those that end an answer, the usual one first.
    stop_tokens: Sequence[str] = ()
    #: The run's `chat_template_kwargs`, such as `enable_thinking`.
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> "ChatTemplate | None":
        if state is None:
            return None
        tokens = tuple(state["control_tokens"]), tuple(state["stop_tokens"])
        return cls(state["source"], state["variables"], *tokens, state.get("arguments", {}))

    def state(self) -> dict[str, Any]:
        state = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {key: value for key, value in state.items() if value or key != "arguments"}

    def with_arguments(self, arguments: Any, what: str, strict: bool = True) -> "ChatTemplate":
        """Return it with these arguments over its own. `what` names them in an error.

        With `strict`, it must have a use for each. A data set may carry those of another template.
        """
        if not arguments:
            return self
        if not isinstance(arguments, dict) or not all(str(n).isidentifier() for n in arguments):
            raise UserError(f"{what} must map names to values, as in {{enable_thinking: false}}.")
        arguments = without_nulls(arguments)
        for name, value in arguments.items():
            if name in _NO_ARGUMENTS:
                raise UserError(f"{what} cannot set `{name}`, which is given to every template.")
            if str(value).casefold() in ("true", "false") and isinstance(value, str):
                raise UserError(f"{what} has the text {value!r} for `{name}`. Drop its quotes.")
            if strict and not re.search(rf"\b{name}\b", self.source):
                raise UserError(
                    f"{what}: the chat template takes no `{name}`. Remove it, or set "
                    "data.chat_template to one that does."
                )
        return replace(self, arguments={**self.arguments, **arguments})

    @cached_property
    def reasoning_key(self) -> str:
        """The field of a message in which it takes reasoning, or "" if it keeps none.

        In `content`, the reasoning comes first, inside `<think>` tags.
        """
        for key in REASONING_KEYS:
            if re.search(rf"""[.'"]{key}\b""", self.source):
                return key
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": "<think>ThoughtOfTheProbe</think>."}
        with suppress(TemplateFault):
            if "ThoughtOfTheProbe" in self.render([question, answer, question], (), True):
                return "content"
        return ""

    @property
    def portable(self) -> str:
        """The source with its variables set, so that no other program's idea of them counts."""
        lines = (
            f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
            for name, value in self.variables.items()
            if name in self.source
        )
        return "".join(line for line in lines if line not in self.source) + self.source

    def render(
        self,
        messages: Sequence[dict[str, Any]],
        tools: Sequence[dict[str, Any]] = (),
        add_generation_prompt: bool = False,
    ) -> str:
        try:
            return _compiled(self.source).render(
                {"documents": None, **self.variables, **self.arguments},
                messages=messages,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
            )
        except TemplateSyntaxError as error:
            raise TemplateFault(f"line {error.lineno}: {error.message}".rstrip(".")) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFault(str(error).rstrip(".")[:300]) from None


class _GenerationBlocks(Extension):
    """Accepts `{% generation %}`. Answers are found without it, since most templates lack it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with the same answers, for a corpus that asks millions of times."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        # Jinja finds `message.role` only after an AttributeError.
        if type(obj) is dict and attribute in obj and not hasattr(obj, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        return {**self.globals, **(d or {})}  # Every render copies it, and a ChainMap is slow.


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as transformers does. Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compiled(source: str) -> Template:
    """Compile a template with the settings and the helpers that transformers gives it."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": TODAY.strftime}
    return sandbox.from_string(source)
