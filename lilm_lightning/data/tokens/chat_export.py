"""Write a chat template for other programs, so that they ask the model as it was trained.

They hand a template the messages as they come, today's date, and none of the run's arguments. A
preamble puts each right. It keeps to the Jinja that llama.cpp knows, which has no `dict()`.
"""

import json
import re
from dataclasses import replace
from typing import Any

from lilm_lightning.data.read.messages import REASONING_KEYS
from lilm_lightning.data.tokens.chat_template import TODAY, ChatTemplate

# What `conversation_of` and `ChatEncoder` do in Python. A field that is absent gets the key ''.
# llama.cpp joins a content's parts in its own way, unless it sees `m.content[0]` being read.
_NORMALISE = r"""
{%- set lilm = namespace(messages=[], tools=[], text='') %}
{%- for m in messages %}
    {%- set lilm.text = m.content if m.content is string else '' %}
    {%- for part in (m.content if m.content and m.content[0] is mapping else []) %}
        {%- set lilm.text = lilm.text + part.text %}
    {%- endfor %}
    {%- set thought = THOUGHT %}
    {%- if thought and lilm_reasoning_key == 'content' %}
        {%- set lilm.text = '<think>\n' + thought + '\n</think>\n\n' + lilm.text %}
    {%- endif %}
    {%- set lilm.messages = lilm.messages + [{
        (lilm_reasoning_key if thought and lilm_reasoning_key != 'content' else ''): thought,
        ('tool_calls' if m.tool_calls else ''): m.tool_calls,
        ('name' if m.name and m.role == 'tool' else ''): m.name,
        ('tool_call_id' if m.tool_call_id else ''): m.tool_call_id,
        '': '',
        'role': 'system' if m.role == 'developer' else m.role,
        'content': lilm.text
    }] %}
{%- endfor %}
{%- set messages = lilm.messages %}
{%- for tool in tools or [] %}
    {%- set wrapped = tool if tool.function else {'type': 'function', 'function': tool} %}
    {%- set lilm.tools = lilm.tools + [wrapped] %}
{%- endfor %}
{%- set tools = lilm.tools or tools %}
""".strip()
_END = "\n{#- The template that the model was trained with follows. #}\n"


def exported_template(template: ChatTemplate) -> str:
    """Return the source with its preamble. A caller can still override the run's arguments."""
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {_literal(value)} %}}"
        for name, value in template.arguments.items()
    ]
    if "strftime_now" in template.source:
        codes = sorted(set(re.findall(r"%-?[A-Za-z]", template.source)))
        date = "".join(f".replace('{code}', {_literal(TODAY.strftime(code))})" for code in codes)
        lines.append(f"{{%- macro strftime_now(text) %}}{{{{ text{date} }}}}{{% endmacro %}}")
    lines.append(f"{{%- set lilm_reasoning_key = {_literal(template.reasoning_key)} %}}")
    # llama.cpp tells a template like DeepSeek's by its never naming a field for reasoning.
    fields = [f"m.{key}" for key in REASONING_KEYS if template.reasoning_key]
    lines.append(_NORMALISE.replace("THOUGHT", " or ".join([*fields, "''"])))
    return "\n".join(lines) + _END + template.portable


def gguf_template(template: ChatTemplate) -> str:
    """Undo what llama-server sets unasked: `enable_thinking`, and today's date."""
    question = [{"role": "user", "content": "?"}]
    off, on = (
        replace(template, arguments={**template.arguments, "enable_thinking": is_on})
        for is_on in (False, True)
    )
    usual, without, reasoning = (one.render(question, (), True) for one in (template, off, on))
    switch = "{%- set enable_thinking = think if think is defined else false %}\n"
    dates = [name for name in ("date_string", "datetime") if name in template.source]
    unset = "".join(f"{{%- set {name} = lilm_undefined %}}\n" for name in dates)
    return switch * (usual == without != reasoning) + unset + exported_template(template)


def template_of_export(source: str, roles: dict[str, Any]) -> ChatTemplate | None:
    """Undo `exported_template`. `roles` is the entry `lilm` of tokenizer_config.json."""
    return ChatTemplate.from_state({"source": source.split(_END, 1)[-1], **roles})


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
