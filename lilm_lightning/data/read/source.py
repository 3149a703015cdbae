"""Describe a source, which is one entry of `data.train`, `data.val` or `data.test`.

This file goes by names alone, such as those of files and columns. `files` looks at what is there.
"""

import dataclasses
import io
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "bin", "npy"]
FormName = Literal[
    "text", "messages", "sharegpt", "alpaca", "prompt-completion", "pairs", "prompts"
]
ControlTokens = Literal["text"]
TrainOn = Literal["last_answer", "every_answer"]
RawDtype = Literal["uint16", "uint32"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".ldjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".psv"), "csv"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".bin": "bin",
    ".npy": "npy",
}
#: Without those of a project's own documents.
DATA_EXTENSIONS = FORMATS.keys() - {".md", ".rst"}
_COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# What sharding, `split`, a second download or a backup puts after an extension.
_AFTER_EXTENSION = re.compile(
    r"([-_.](part|shard|chunk)?[-_.]?\d+([-_]of[-_]\d+)?|[-_.]a[a-z]|\.(bak|old|orig)| \(\d+\)|~)$"
)
_SYSTEM_FILES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "lost+found"}
# A lowercase letter after it makes it a word of LaTeX, such as \newpage.
_ESCAPE = re.compile(r"\\(?:[nrtf0](?![a-z])|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|\\(?=[nrtf0xu]))")
_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]*")


@dataclass
class Source:
    """One corpus.

    Args:
        path: A file, folder, glob, URL, Hub data set, or `python-stdlib`.
        name: Its label in metrics and summaries. Defaults to the end of the path.
        weight: Its share of the training sequences. Without weights, shares follow the sizes.
        max_tokens: Use only this many tokens from its start, the hold-out included.
        column: The column of text, token ids or messages. Defaults to `text`, or else `input_ids`.
        encoding: The encoding of text, JSON and CSV files. Defaults to UTF-8.
        separator: The characters that end a document inside a file or a row, such as `\\n`.
        subset: The subset (configuration) of a Hub data set.
        split: The split of a data set, folder or glob. `all` takes every file of the last two.
        revision: The branch, tag or commit of a Hub data set.
        format: The format of its files, where their extension does not say.
        dtype: The type of the ids in a `.bin` file that has no header.
        form: What a table's rows are, where its columns could be read in two ways.
        control_tokens: `text` allows a source full of `<|im_end|>` and the like, as plain text.
        train_on: The answers to score. By default, all that the data does not mark otherwise.
    """

    path: str
    name: str | None = None
    weight: float | None = None
    max_tokens: int | None = None
    column: str | None = None
    encoding: str | None = None
    separator: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    format: Format | None = None
    dtype: RawDtype | None = None
    form: FormName | None = None
    control_tokens: ControlTokens | None = None
    train_on: TrainOn | None = None

    def __repr__(self) -> str:
        options = {**vars(self), "path": self.shown}
        return f"Source({', '.join(f'{k}={v!r}' for k, v in options.items() if v is not None)})"

    @property
    def shown(self) -> str:
        """The path without credentials."""
        return str(redact(self.path))

    @property
    def is_local(self) -> bool:
        """Whether it can be read without the network."""
        # A Hub name is `owner/name`, where there is no folder `owner`.
        first, *rest = Path(self.path).expanduser().parts or ["."]
        return "://" not in self.path and (len(rest) != 1 or Path(first).exists())

    @property
    def separator_text(self) -> str | None:
        """The separator with its escapes read, since a shell or single quotes leave them."""
        return self.separator and _ESCAPE.sub(
            lambda escape: escape[0].encode().decode("unicode_escape"), self.separator
        )

    def refuse_options(self, *options: str) -> None:
        """Refuse any of these options that is set, since it would do nothing."""
        for option in options:
            if getattr(self, option) is not None:
                raise UserError(
                    f"{self.shown}: `{option}` does not apply to these files. "
                    "Remove it, or set `format` if their extension misleads."
                )


def without_query(path: str) -> str:
    """Strip a URL's query and fragment. Outside the web, a lone ? is part of a name."""
    return re.sub(r"^(https?://[^?#]*|\w+://[^?]*(?=\?.*=))[?#].*", r"\1", path)


def suffixes(path: str) -> tuple[str, str]:
    """Return the extensions of a file's content and of its compression, in lower case."""

    def split(name: str) -> tuple[str, str]:
        stem, suffix = posixpath.splitext(_AFTER_EXTENSION.sub("", name))
        return (stem, suffix) if suffix in (*FORMATS, *_COMPRESSIONS) else posixpath.splitext(name)

    stem, suffix = split(without_query(path).lower())
    return (split(stem)[1], suffix) if suffix in _COMPRESSIONS else (suffix, "")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FILES or name.endswith(":Zone.Identifier")


def match_column(found: Sequence[str], *wanted: str) -> str | None:
    """Return the first of the wanted columns that a table has, as the table spells it."""
    for name in wanted:
        if name in found:
            return name
        for column in found:
            if column.strip().casefold() == name.casefold():
                return column
    return None


def named_sources(setting: Any, split: str) -> dict[str, Source]:
    """Check the value of `data.<split>`, and key its sources by unique names."""
    if setting is None:
        return {}
    entries = setting if isinstance(setting, list | tuple) else [setting]
    sources = [_checked(entry, split) for entry in entries]
    if len({source.weight is None for source in sources}) > 1:
        raise UserError(f"data.{split}: give a weight to every source, or to none.")
    given = [source.name for source in sources if source.name]
    if len(set(given)) < len(given):
        raise UserError(f"data.{split}: two sources have the same name. Names: {given}.")
    return dict(zip(source_names(sources), sources, strict=True))


def source_names(sources: Sequence[Source]) -> list[str]:
    """Give each source its name, or else a unique one from the end of its path."""
    given = {source.name for source in sources}
    names: list[str] = []
    for source in sources:
        name = stem = source.name or _default_name(source)
        copy = 1
        while not source.name and (name in names or name in given):
            copy += 1
            name = f"{stem}-{copy}"
        names.append(name)
    return names


def _checked(entry: Any, split: str) -> Source:
    if isinstance(entry, Source):
        entry = vars(entry)
    options = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    known = [field.name for field in dataclasses.fields(Source)]
    if unknown := [key for key in options if key not in known]:
        raise UserError(f"data.{split}: a source has no option {unknown[0]!r}. Options: {known}.")
    path = options.get("path")
    if not path or not isinstance(path, str | os.PathLike):
        raise UserError(f"data.{split}: a source needs a path: a file, folder, URL or data set.")
    source = Source(**{**options, "path": os.fspath(path)})
    if fault := _fault(source, split):
        raise UserError(f"data.{split}, source {source.shown}: {fault}.")
    return source


def _fault(source: Source, split: str) -> str | None:
    """Say what is wrong with a source's options, or return None."""
    if source.name is not None and not _NAME.fullmatch(source.name):
        return "name may hold only A-Z, a-z, 0-9, '_', '-' and '.', and may not start with a dot"
    if source.weight is not None and split != "train":
        return "only training sources take a weight, since evaluation scores every token"
    if source.weight is not None and not 0 < source.weight < math.inf:
        return f"weight must be a positive number, not {source.weight}"
    cap = source.max_tokens
    if cap is not None and (not isinstance(cap, int) or cap < 2):
        return f"max_tokens must be a whole number above 1, not {cap!r}"
    for option in "column", "encoding", "separator", "subset", "split", "revision":
        if (value := getattr(source, option)) is not None and not (
            value and isinstance(value, str)
        ):
            return f"{option} must be some text in quotes, not {value!r}"
    kinds = {"format": Format, "dtype": RawDtype, "form": FormName, "control_tokens": ControlTokens}
    for option, kind in [*kinds.items(), ("train_on", TrainOn)]:
        if getattr(source, option) not in (None, *(choices := get_args(kind))):
            return f"{option} must be one of {', '.join(choices)}"
    try:
        io.TextIOWrapper(io.BytesIO(), source.encoding or "utf-8")
    except LookupError:
        return f"{source.encoding!r} is not a text encoding. Examples: utf-16, cp1252, latin-1"
    return None


def _default_name(source: Source) -> str:
    path = without_query(source.shown) if "://" in source.path else source.path
    plain = unicodedata.normalize("NFKD", path).encode("ascii", "ignore").decode()
    for part in reversed(re.split(r"[/\\]", plain)):
        stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", part)
        if name := re.sub(r"[^A-Za-z0-9_.-]+", "_", stem)[:40].strip("._-"):
            return name
    return "data"
