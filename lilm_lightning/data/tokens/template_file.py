"""Reading a chat template from a file, without what an editor has added to it."""

import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError

from lilm_lightning.errors import UserError

# Jinja drops one final line break itself. Any more after plain text may be meant.
_AFTER_THE_END = re.compile(r"(?<=[%#}]\})\s+\Z|(?<!\n)\n\Z")


def template_source(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        raise UserError(f"The chat template {path} is not UTF-8. Save it as that.") from None
    source = _AFTER_THE_END.sub("", re.sub(r"\r\n?", "\n", text))
    _warn_of_unseen_spaces(path.absolute(), source)
    return source


@cache
def _warn_of_unseen_spaces(path: Path, source: str) -> None:
    """They stay, as they do in transformers, since a model may have learned them."""
    with suppress(TemplateSyntaxError):  # which is reported when it is rendered
        for line, kind, text in Environment(trim_blocks=True, lstrip_blocks=True).lex(source):
            if kind == "data" and (found := re.search(r"[ \t]\n", text)):
                line += text.count("\n", 0, found.start())
                print(
                    f"warning: line {line} of {path} ends in a space, which goes into the "
                    "conversations with its line break. Remove it, unless that is meant.",
                    file=sys.stderr,
                )
                return
