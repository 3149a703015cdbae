"""Showing someone's text so that a terminal, a Markdown reader or LaTeX does not act on it."""

import re
from collections.abc import Iterable, Sequence

# Controls, the marks that reorder a line or break it, and the halves of undecodable names.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore inside a word is inert. An address would become a link without any brackets.
_MARKUP = re.compile(
    r"[\\`*{}\[\]<>#|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=[/a-zA-Z])|(?<=[wW]{3})\.(?=\w)"
)
_LIST_MARKER = re.compile(r"^ *(?:(?=[-+](?: |$)|--[- ]*$)|\d+(?=[.)](?: |$)))")
_LATEX = {
    **{special: f"\\{special}" for special in "#$%&_{}"},
    # After a row's \\, these would be its options.
    **{option: f"{{{option}}}" for option in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    # The default font has other signs in their places.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
_LIGATURE = re.compile(r"([-',])(?=\1)")


def printable(text: str, keep_newlines: bool = False) -> str:
    r"""Spell out each control character, as in `\x1b`. `keep_newlines` keeps tabs too."""
    kept = "\n\t" if keep_newlines else ""
    return _CONTROL.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)


def aligned(rows: Iterable[Sequence[str]], sides: Sequence[str]) -> list[str]:
    """Lay out a table for a terminal. Each column's side is < or >."""
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=False)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in table]


def markdown_text(text: str) -> str:
    """One line that Markdown shows as it is, also in a table's cell, a list or a heading."""
    return _LIST_MARKER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", printable(text)))


def latex_text(text: str) -> str:
    """One line that LaTeX sets as it is, also in a table's cell or a caption."""
    return _LIGATURE.sub(r"\1{}", printable(text).translate(str.maketrans(_LATEX)))
