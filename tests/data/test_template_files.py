"""A template's file, as editors save it."""

from pathlib import Path

import pytest

from lilm_lightning.data.tokens.chat_setup import for_chat
from lilm_lightning.data.tokens.chat_template import ChatTemplate
from lilm_lightning.data.tokens.published import template_beside
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer

CLEAN = """\
{% for m in messages %}
é: {{ m.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}é: {% endif %}"""
SAVED = {
    "final line break": f"{CLEAN}\n".encode(),
    "blank lines": f"{CLEAN}\n\n\n".encode(),
    "line of spaces": f"{CLEAN}\n  \n".encode(),
    "windows": f"{CLEAN}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
}
QUESTION = [{"role": "user", "content": "?"}]


def read(content):
    Path("chat_template.jinja").write_bytes(content)
    own = template_beside(Path("tokenizer_config.json"))
    assert for_chat(ByteTokenizer(), "chat_template.jinja").chat.source == own.source
    return own


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_it_is_the_clean_template(content, capsys):
    assert read(content).source == CLEAN
    assert not capsys.readouterr().err


@pytest.mark.parametrize("end", ["A:", "A: \n", "A:\n\n"])
def test_white_space_after_final_text_is_kept_as_jinja_keeps_it(end):
    source = CLEAN + end
    assert read(source.encode()).render(QUESTION) == ChatTemplate(source).render(QUESTION)
