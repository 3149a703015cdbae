"""Read the rows of JSON, CSV, Parquet and Arrow files, naming the place of every fault."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee, zip_longest
from typing import Any

from lilm_lightning.data.read.files import READ_CHARS, DataFile
from lilm_lightning.data.read.messages import conversation_of, is_turn_list, without_nulls
from lilm_lightning.data.read.records import Columns, Record, content_column
from lilm_lightning.data.read.source import Source, suffixes
from lilm_lightning.errors import UserError

Records = Iterator[Record]

_SPACE = re.compile(r"[ \t\n]*")
#: For each place in a JSON file, where a mark, a value or the end of the file leads.
_JSON_GRAMMAR = {
    "start": {"[": "item", "value": "records", "": "end"},
    "records": {"value": "records", "": "end"},
    "item": {"value": "after item", "]": "closed"},
    "after item": {",": "item", "]": "closed"},
    "closed": {"": "end"},
}
_JSON = json.JSONDecoder(strict=False)


def _json_records(file: DataFile, source: Source, columns_class: type[Columns]) -> Records:
    name, keys, columns = str(file), None, None
    rows = _json_lines(file, source) if file.format == "jsonl" else _json(file, source)
    for line, row in rows:
        place = f"{name}, line {line}"
        if not isinstance(row, dict):
            if source.column and row:
                raise UserError(f"{place}: this record has no columns. Remove `column`.")
            is_chat = is_turn_list(row) and source.form != "text"
            yield Record(place, conversation_of(row, None, place) if is_chat else row)
            continue
        if columns is None or row.keys() != keys:
            keys, columns = row.keys(), columns_class(list(row), source, place)
        yield columns.record(row, place)


def _broken_json(file: DataFile, line: int, cause: str) -> UserError:
    fix = "Mend or remove that record. JSON over many lines needs `format: json`."
    return UserError(f"{file}, line {line}: broken JSON ({cause}). {fix}")


def _json_lines(file: DataFile, source: Source) -> Iterator[tuple[int, Any]]:
    with file.open_text(source.encoding) as text:
        for number, line in enumerate(text, 1):
            # Files joined with `cat` keep their byte-order marks.
            if line := line.lstrip("\ufeff").strip():
                try:
                    row = _JSON.decode(line)
                except json.JSONDecodeError as error:
                    raise _broken_json(file, number, error.msg) from None
                yield number, row


def _json(file: DataFile, source: Source) -> Iterator[tuple[int, Any]]:
    """Stream an array of records, or records one after another, each with its line."""
    with file.open_text(source.encoding) as text:
        buffer, at, line, place, has_more = "", 0, 1, "start", True
        while place != "end":
            start = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
            mark, allowed, fault = buffer[start : start + 1], _JSON_GRAMMAR[place], None
            end = start + 1
            if mark not in allowed and "value" in allowed and mark:
                try:
                    mark, (value, end) = "value", _JSON.raw_decode(buffer, start)
                except json.JSONDecodeError as error:
                    fault, end = error, len(buffer) if "Unterminated" in error.msg else error.pos
            # Near the end of the buffer, a value or a fault may only be cut short.
            if has_more and end > len(buffer) - 16:
                more = text.read(max(READ_CHARS, len(buffer) - at))
                buffer, at, has_more = buffer[at:] + more, 0, bool(more)
                continue
            if fault or mark not in allowed:
                line += buffer.count("\n", at, fault.pos if fault else start)
                cause = fault.msg if fault else "expected one array, with commas and a closing ']'"
                raise _broken_json(file, line, cause)
            if mark == "value":
                yield line + buffer.count("\n", at, start), value
            at, line, place = end, line + buffer.count("\n", at, end), allowed[mark]


def _csv(file: DataFile, source: Source, columns_class: type[Columns]) -> Records:
    csv.field_size_limit(2**31 - 1)
    with file.open_text(source.encoding) as text:
        filled = ((n, line) for n, line in enumerate(text, 1) if line.strip(" \t\n,;"))
        first, heading = next(filled, (0, ""))
        if re.fullmatch(r"sep=.\n?", heading):  # Excel's note of the delimiter
            first, heading = next(filled, (0, ""))
        if not heading:
            return
        # The delimiter is the one under which the header has the wanted column.
        usual = "\t,;|" if suffixes(file.path)[0] == ".tsv" else ",;\t|"
        usual = "\t" if file.format == "tsv" else usual
        headers = {mark: next(csv.reader([heading], delimiter=mark)) for mark in usual}
        mark = next((m for m in usual if content_column(headers[m], source)), None)
        mark = mark or max(usual, key=lambda m: len(headers[m]))
        header, name = headers[mark], str(file)
        place = f"{name}, line {first}, which must be the header and no title"
        columns = columns_class(header, source, place)
        index, line = header.index(columns.content), first + 1
        titles = [title.strip(" ") for title in header]
        widths: dict[int, int] = {}
        least = len(header) if file.is_format_named else 0
        try:
            for row, lines in _csv_rows(text, mark, header, file):
                # Files joined with `cat` repeat the header, but a lone "text" may be a document.
                is_header = len(row) > 1 and [cell.strip("\ufeff ") for cell in row] == titles
                if not is_header and any(cell.strip() for cell in row):
                    if len(row) <= index or any(row[len(header) :]):
                        raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                    # A bare comma makes a row wider than the rest, even if it ends in nothing.
                    widths.setdefault(max(len(row), least), line)
                    if len(widths) > 1 and columns.is_strict:
                        (fewer, other), (more, line) = sorted(widths.items())
                        raise csv.Error(f"{more} fields, where line {other} has {fewer}")
                    cells = dict(zip_longest(header, row, fillvalue=""))
                    values = {key: _cell(key, cells[key], columns) for key in columns.names}
                    yield columns.record(values, f"{name}, line {line}")
                line += lines
        except (csv.Error, json.JSONDecodeError) as error:
            fix = (
                f"Put double quotes around a field that holds {mark!r}, a quote or a line break, "
                "and double the quotes inside it."
            )
            if file.format == "tsv":
                fix = "Remove the tabs and line breaks inside its fields."
            elif mark == "\t" and not file.is_format_named:
                fix = "Set `format: tsv` if quotes are plain text, or `csv` if they enclose fields."
            if not file.is_format_named and min(widths, default=len(header)) < len(header):
                fix += " If rows only leave out their last fields, `format: csv` accepts that."
            raise UserError(f"{name}, line {line}: broken CSV ({error}). {fix}") from None


def _csv_rows(
    text: Iterable[str], mark: str, header: list[str], file: DataFile
) -> Iterator[tuple[list[str], int]]:
    """Yield each row with its number of lines, and refuse quotes that read in two ways."""
    if file.format == "tsv":
        yield from ((line.removesuffix("\n").split("\t"), 1) for line in text)
        return
    text, copy = tee(text)
    # Where the header is typed as "id, text", that space is no part of the text below it.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    rows, taken = csv.reader(text, delimiter=mark, skipinitialspace=is_spaced, strict=True), 0
    quotes_enclose: set[bool] = set()
    for row in rows:
        lines, taken = list(islice(copy, rows.line_num - taken)), rows.line_num
        if '"' in lines[0] and not file.is_format_named:
            unquoted = [line.removesuffix("\n").split(mark) for line in lines]
            are_rows = all(
                len(cells) == len(header) > 1 and (cells[0] if mark == "\t" else cells[0].isdigit())
                for cells in unquoted
            )
            if are_rows and len(lines) > 1:
                raise csv.Error(
                    f"a quote joins {len(lines)} lines that each look like a row, "
                    "which only `format: csv` accepts"
                )
            if are_rows and mark == "\t":
                quotes_enclose |= {cell[0] == '"' for cell in unquoted[0] if '"' in cell}
                if len(quotes_enclose) > 1:
                    raise csv.Error("some quotes enclose a field, and others are plain text")
        yield row, len(lines)


def _cell(name: str, cell: str, columns: Columns) -> Any:
    """Read a CSV cell: text as it stands, and a list of numbers from its JSON."""
    if not columns.has_ids:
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
                if columns.is_form or is_turn_list(row[columns.content]):
                    row = {name: without_nulls(cell) for name, cell in row.items()}
                yield columns.record(row, f"{file}, row {number}")


def _parquet(file: DataFile, source: Source, columns_class: type[Columns]) -> Records:
    import pyarrow.parquet

    with file.open(seekable=True) as stream:
        # No read-ahead: it holds whole row groups, and its threads can outlive the interpreter.
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        columns = columns_class(table.schema_arrow.names, source, str(file))
        batches = table.iter_batches(256, columns=columns.names, use_threads=False)
        yield from _batch_records(batches, columns, str(file))


def _arrow(file: DataFile, source: Source, columns_class: type[Columns]) -> Records:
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
        columns = columns_class(reader.schema.names, source, str(file))
        yield from _batch_records(batches, columns, str(file))


#: For each format of table, the function that reads its rows.
TABLE_READERS: dict[str, Callable[[DataFile, Source, type[Columns]], Records]] = {
    "jsonl": _json_records,
    "json": _json_records,
    "csv": _csv,
    "tsv": _csv,
    "parquet": _parquet,
    "arrow": _arrow,
}
