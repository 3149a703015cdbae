"""Read the rows of JSON, CSV, Parquet and Arrow files, naming the place of every fault."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

from lilm_lightning.data.read.files import READ_CHARS, DataFile
from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError

#: A row's place in its file, such as "line 7", and its text or token ids.
Records = Iterator[tuple[str, Any]]

_DEFAULT_COLUMNS = ("text", "input_ids")
_MASK = "attention_mask"
_NOT_SPACE = re.compile(r"[^ \t\n]")
_JSON = json.JSONDecoder(strict=False)


def _match_column(found: Sequence[str], source: Source) -> str | None:
    for wanted in [source.column] if source.column else _DEFAULT_COLUMNS:
        if wanted in found:
            return wanted
        for name in found:
            if name.strip().casefold() == wanted.casefold():
                return name
    return None


def _column(found: Sequence[str], source: Source, place: str) -> str:
    if (name := _match_column(found, source)) is None:
        raise UserError(
            f"{place}: no column {source.column or 'text'!r}. Columns found: "
            f"{repr(list(found))[:500]}. Set the source's `column` to the one that holds the text."
        )
    if found.count(name) > 1:
        raise UserError(f"{place}: several columns are called {name!r}. Rename all but one.")
    return name


def _value(row: dict[str, Any], column: str) -> Any:
    value, mask = row[column], row.get(_MASK)
    if isinstance(value, list) and isinstance(mask, list) and len(mask) == len(value):
        return [token for token, real in zip(value, mask, strict=True) if real]
    return value


def _json_record(row: Any, file: DataFile, line: int, source: Source) -> tuple[str, Any]:
    if isinstance(row, dict):
        column = source.column or "text"
        if column not in row:
            column = _column(list(row), source, f"{file}, line {line}")
        row = _value(row, column)
    return f"line {line}", row


def _broken_json(file: DataFile, line: int, cause: str) -> UserError:
    return UserError(f"{file}, line {line}: broken JSON ({cause}). Mend or remove that record.")


def _json_lines(file: DataFile, source: Source) -> Records:
    with file.open_text(source.encoding) as text:
        for number, line in enumerate(text, 1):
            # Files joined with `cat` keep their byte-order marks.
            if line := line.lstrip("\ufeff").strip():
                try:
                    row = _JSON.decode(line)
                except json.JSONDecodeError as error:
                    hint = "; for JSON over many lines, set `format: json`" * (line in ("[", "{"))
                    raise _broken_json(file, number, error.msg + hint) from None
                yield _json_record(row, file, number, source)


class _JsonScanner:
    """Takes one JSON value after another from a file of any size."""

    def __init__(self, file: DataFile, text: TextIO) -> None:
        self.file, self.text = file, text
        self.buffer, self.at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        more = self.text.read(max(READ_CHARS, len(self.buffer) - self.at))
        if more:
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self.buffer) - 16
                if not (cut_short and self._read_more()):
                    self._advance(error.pos)
                    raise _broken_json(self.file, self.line, error.msg) from None
            else:
                self._advance(end)
                return value


def _json(file: DataFile, source: Source) -> Records:
    """An array of records, or records one after another."""
    with file.open_text(source.encoding) as text:
        scanner = _JsonScanner(file, text)
        in_array = scanner.take("[")
        while scanner.peek() and not (in_array and scanner.peek() == "]"):
            line = scanner.line
            yield _json_record(scanner.value(), file, line, source)
            if in_array and not scanner.take(","):
                break
        if in_array and not scanner.take("]"):
            raise _broken_json(file, scanner.line, "expected ',' or the closing ']'")
        if scanner.peek():
            raise _broken_json(file, scanner.line, "text after the closing ']'")


def _csv(file: DataFile, source: Source) -> Records:
    csv.field_size_limit(2**31 - 1)
    with file.open_text(source.encoding) as text:
        filled = ((n, line) for n, line in enumerate(text, 1) if line.strip(" \t\n,;"))
        first, heading = next(filled, (0, ""))
        if re.fullmatch(r"sep=.\n?", heading):  # Excel's note of the delimiter
            first, heading = next(filled, (0, ""))
        if not heading:
            return
        # The delimiter is the one under which the header has the wanted column.
        usual = "\t,;|" if ".tsv" in file.path.lower() else ",;\t|"
        headers = {mark: next(csv.reader([heading], delimiter=mark)) for mark in usual}
        mark = next((m for m in usual if _match_column(headers[m], source)), None)
        mark = mark or max(usual, key=lambda m: len(headers[m]))
        header = headers[mark]
        index = header.index(_column(header, source, f"{file}, line {first}, read as the header"))
        rows = csv.reader(chain([heading], text), delimiter=mark, strict=True)
        line = first
        try:
            for row in rows:
                # Files joined with `cat` repeat the header, but a lone "text" may be a document.
                is_header = row == header and (len(row) > 1 or line == first)
                if not is_header and any(cell.strip() for cell in row):
                    if len(row) <= index or any(row[len(header) :]):
                        raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                    cell = row[index]
                    yield f"line {line}", _ids(cell) if header[index] == "input_ids" else cell
                line = first + rows.line_num
        except (csv.Error, json.JSONDecodeError) as error:
            raise UserError(
                f"{file}, line {line}: broken CSV ({error}). Put double quotes around a field "
                f"that holds {mark!r}, a quote or a line break, and double the quotes inside it."
            ) from None


def _ids(cell: str) -> Any:
    return json.loads(cell) if cell.strip() else None


def _batch_records(batches: Iterator[Any], columns: list[str]) -> Records:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), 256):
            for row in batch.select(columns).slice(start, 256).to_pylist():
                number += 1
                yield f"row {number}", _value(row, columns[0])


def _table_columns(names: list[str], file: DataFile, source: Source) -> list[str]:
    return [_column(names, source, str(file)), *([_MASK] if _MASK in names else [])]


def _parquet(file: DataFile, source: Source) -> Records:
    import pyarrow.parquet

    with file.open(seekable=True) as stream:
        # No read-ahead: it holds whole row groups, and its threads can outlive the interpreter.
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        columns = _table_columns(table.schema_arrow.names, file, source)
        batches = table.iter_batches(256, columns=columns, use_threads=False)
        yield from _batch_records(batches, columns)


def _arrow(file: DataFile, source: Source) -> Records:
    import pyarrow.ipc

    with file.open(seekable=True) as stream:
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        if is_stream:
            reader = batches = pyarrow.ipc.open_stream(stream, options=options)
        else:
            reader = pyarrow.ipc.open_file(stream, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _batch_records(batches, _table_columns(reader.schema.names, file, source))


READERS: dict[str, Callable[[DataFile, Source], Records]] = {
    "jsonl": _json_lines,
    "json": _json,
    "csv": _csv,
    "parquet": _parquet,
    "arrow": _arrow,
}
