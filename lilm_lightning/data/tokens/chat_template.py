"""A chat template: the Jinja that lays a conversation out as text, and its control tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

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
_TODAY = datetime(2024, 7, 26)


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

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> "ChatTemplate | None":
        if state is None:
            return None
        tokens = tuple(state["control_tokens"]), tuple(state["stop_tokens"])
        return cls(state["source"], state["variables"], *tokens)

    def state(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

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
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self.variables,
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


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as transformers does. Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compiled(source: str) -> Template:
    """Compile a template with the settings and the helpers that transformers gives it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _TODAY.strftime}
    return sandbox.from_string(source)
