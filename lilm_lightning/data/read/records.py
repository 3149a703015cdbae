"""Read the rows of JSON, CSV, Parquet and Arrow files, naming the place of every fault."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any, TextIO

from lilm_lightning.data.read.columns import Columns, Record, find_column
from lilm_lightning.data.read.files import READ_CHARS, DataFile
from lilm_lightning.data.read.source import Source
from lilm_lightning.errors import UserError

Records = Iterator[Record]

_NOT_SPACE = re.compile(r"[^ \t\n]")
_JSON = json.JSONDecoder(strict=False)


def _json_records(rows: Iterable[tuple[int, Any]], file: DataFile, source: Source) -> Records:
    name, keys, columns = str(file), None, None
    for line, row in rows:
        place = f"{name}, line {line}"
        if not isinstance(row, dict):
            yield Record(place, row)
            continue
        if columns is None or row.keys() != keys:
            keys, columns = row.keys(), Columns(list(row), source, place)
        yield columns.record(row, place)


def _broken_json(file: DataFile, line: int, cause: str) -> UserError:
    return UserError(f"{file}, line {line}: broken JSON ({cause}). Mend or remove that record.")


def _json_lines(file: DataFile, source: Source) -> Iterator[tuple[int, Any]]:
    with file.open_text(source.encoding) as text:
        for number, line in enumerate(text, 1):
            # Files joined with `cat` keep their byte-order marks.
            if line := line.lstrip("\ufeff").strip():
                try:
                    row = _JSON.decode(line)
                except json.JSONDecodeError as error:
                    hint = "; for JSON over many lines, set `format: json`" * (line in ("[", "{"))
                    raise _broken_json(file, number, error.msg + hint) from None
                yield number, row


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


def _json(file: DataFile, source: Source) -> Iterator[tuple[int, Any]]:
    """An array of records, or records one after another."""
    with file.open_text(source.encoding) as text:
        scanner = _JsonScanner(file, text)
        in_array = scanner.take("[")
        while scanner.peek() and not (in_array and scanner.peek() == "]"):
            line = scanner.line
            yield line, scanner.value()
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
        mark = next((m for m in usual if find_column(headers[m], source)), None)
        mark = mark or max(usual, key=lambda m: len(headers[m]))
        header = headers[mark]
        columns = Columns(header, source, f"{file}, line {first}, read as the header")
        index, name = header.index(columns.content), str(file)
        rows = csv.reader(chain([heading], text), delimiter=mark, strict=True)
        line = first
        try:
            for row in rows:
                # Files joined with `cat` repeat the header, but a lone "text" may be a document.
                is_header = row == header and (len(row) > 1 or line == first)
                if not is_header and any(cell.strip() for cell in row):
                    if len(row) <= index or any(row[len(header) :]):
                        raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                    cells = dict(zip_longest(header, row, fillvalue=""))
                    values = {key: _cell(key, cells[key], columns) for key in columns.names}
                    yield columns.record(values, f"{name}, line {line}")
                line = first + rows.line_num
        except (csv.Error, json.JSONDecodeError) as error:
            raise UserError(
                f"{file}, line {line}: broken CSV ({error}). Put double quotes around a field "
                f"that holds {mark!r}, a quote or a line break, and double the quotes inside it."
            ) from None


def _cell(name: str, cell: str, columns: Columns) -> Any:
    """Text as it stands, and a list of numbers from its JSON."""
    if not columns.ids.strip().casefold().endswith("input_ids"):
        return cell
    if name == columns.ids or (name != columns.content and cell.lstrip().startswith("[")):
        return json.loads(cell) if cell.strip() else None
    return cell


def _batch_records(batches: Iterator[Any], columns: Columns, file: str) -> Records:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), 256):
            for row in batch.select(columns.names).slice(start, 256).to_pylist():
                number += 1
                yield columns.record(row, f"{file}, row {number}")


def _parquet(file: DataFile, source: Source) -> Records:
    import pyarrow.parquet

    with file.open(seekable=True) as stream:
        # No read-ahead: it holds whole row groups, and its threads can outlive the interpreter.
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        columns = Columns(table.schema_arrow.names, source, str(file))
        batches = table.iter_batches(256, columns=columns.names, use_threads=False)
        yield from _batch_records(batches, columns, str(file))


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
        columns = Columns(reader.schema.names, source, str(file))
        yield from _batch_records(batches, columns, str(file))


READERS: dict[str, Callable[[DataFile, Source], Records]] = {
    "jsonl": lambda file, source: _json_records(_json_lines(file, source), file, source),
    "json": lambda file, source: _json_records(_json(file, source), file, source),
    "csv": _csv,
    "parquet": _parquet,
    "arrow": _arrow,
}
