"""Stripping secrets from a Python file, before a copy of it joins a run's record.

A string is a secret if it is given to the name of a credential, as in `API_KEY = "..."`. Any other
loses the secrets of its URLs, and each word that looks like a random token. A file in which nothing
is found stays as it is. Any other is written anew, without its comments.
"""

import ast
import io
import re
import tokenize
from collections.abc import Iterator

from lilm_lightning.redaction import STARS, redact

_LONG_WORD = re.compile(r"[\w-]{15,}", re.ASCII)
# `think_token = "<think>"` decides a result.
_CONTROL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*")


def strip_code(content: bytes) -> bytes:
    """Give a Python file's content with stars for whatever may be a secret."""
    tree = ast.parse(content)
    before = ast.dump(tree)
    for node in ast.walk(tree):
        for name, value in _named_values(node):
            for string in _strings(value):
                if _is_credential(name, str(string.value)):
                    string.value = STARS if isinstance(string.value, str) else STARS.encode()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = _strip_text(node.value)
    if ast.dump(tree) == before and not any(map(_may_hold_secret, _comments(content))):
        return content
    return f"{ast.unparse(tree)}\n".encode()


def is_same_code(one: bytes, other: bytes) -> bool:
    """Whether two Python files differ at most in comments and layout."""
    return ast.dump(ast.parse(one)) == ast.dump(ast.parse(other))


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yield each value that this piece of code gives a name to, with that name."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    yield from zip(map(_name, target.elts), value.elts, strict=False)
                yield _name(target), value
        case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
            yield _name(target), value
        case ast.keyword(str(name), value):
            yield name, value
        case ast.Dict(keys, values):
            yield from zip(map(_name, keys), values, strict=True)
        case ast.arguments():
            positional = [each.arg for each in node.posonlyargs + node.args]
            yield from zip(positional[::-1], node.defaults[::-1], strict=False)
            yield from zip((each.arg for each in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.Call(_, [ast.Constant(str(name)), value]):  # As in getenv("API_KEY", "...").
            yield name, value


def _name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(_, key):
            return _name(key)
    return ""


def _strings(node: ast.AST | None) -> Iterator[ast.Constant]:
    """Yield the strings that a value is made of. A call's or a lookup's only say where it is."""
    match node:
        case ast.Constant(str() | bytes()):
            yield node
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts) | ast.BoolOp(_, parts):
            for part in parts:
                yield from _strings(part)
        case ast.BinOp(one, _, other) | ast.IfExp(_, one, other):
            yield from (*_strings(one), *_strings(other))


def _is_credential(name: str, value: str) -> bool:
    return not _CONTROL_TOKEN.fullmatch(value) and redact({name: value}).get(name) == STARS


def _strip_text(text: str) -> str:
    def strip_word(word: re.Match[str]) -> str:
        # A word is judged as it would be in the path of a share link.
        return STARS if STARS in redact(f"https://host/{word[0]}") else word[0]

    # In a list it is a value. Alone it would be a message, where `token: an id` has a secret.
    (stripped,) = redact([text])
    return _LONG_WORD.sub(strip_word, stripped)


def _comments(content: bytes) -> Iterator[str]:
    tokens = tokenize.tokenize(io.BytesIO(content).readline)
    return (token.string.lstrip("# ") for token in tokens if token.type == tokenize.COMMENT)


def _may_hold_secret(comment: str) -> bool:
    """Err toward yes, which costs only the comments."""
    names_one = any(_is_credential(word, "Value-1") for word in re.findall(r"\w+", comment))
    return _strip_text(comment) != comment or (names_one and bool(re.search("[=:]| is ", comment)))
