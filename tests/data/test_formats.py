"""Files as people save them give the tokens of the clean file, or a message with the cause."""

import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import datasets
import pyarrow
import pyarrow.ipc
import pytest

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.read import tables
from lilm_lightning.data.tokens import chunks
from lilm_lightning.errors import UserError
from tests.data.corpora import byte_stream, documents, serialised, tokens_of, write

TEXTS = documents(12)
TEXT_FORMATS = ["txt", "jsonl", "json", "csv", "tsv"]
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
SAVED_FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": lambda text: text[:-1],
    "blank lines around": lambda text: f"\n\n{text}\n\n",
    "all at once": lambda text: "\ufeff\r\n" + text[:-1].replace("\n", "\r\n"),
}


def expected(extension):
    return byte_stream(["".join(TEXTS)] if extension == "txt" else TEXTS)


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("extension", TEXT_FORMATS)
def test_saved_forms(extension, form):
    path = write(f"a.{extension}", SAVED_FORMS[form](serialised(TEXTS, extension)))
    assert tokens_of(path) == expected(extension)


@pytest.mark.parametrize("extension", TEXT_FORMATS)
def test_awkward_paths_and_hidden_files(extension):
    folder = "my corpus [v2] (café)"
    path = write(f"{folder}/Part [1].{extension.upper()}", serialised(TEXTS, extension))
    for hidden in ".DS_Store", f"._a.{extension}", ".git/x", f"__MACOSX/a.{extension}", "Thumbs.db":
        write(f"{folder}/{hidden}", b"\xff\0")
    write(f"{folder}/empty.{extension}", "")
    write(f"{folder}/blank.{extension}", " \n\n")
    for source in path, folder, f"{folder}/*", f"{folder}/**/*.{extension.upper()}":
        assert tokens_of(source) == expected(extension)


@pytest.mark.parametrize("extension", [*TEXT_FORMATS[1:], "parquet"])
def test_empty_documents_are_skipped(extension):
    padded = [entry for text in TEXTS for entry in ("", text, None, " \n")]
    assert tokens_of(write(f"a.{extension}", padded)) == byte_stream(TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a", "n": 1}\n\n \n{"n": "x", "text": "NA", "m": {}}\n"007"\n'),
        ("a.json", '{"text": "a", "n": 1}\n\n{"n": [2],\n "text": "NA"}{"Text": "007"}'),
        ("a.json", '["a",\n\n"NA", null, {"text": "007", "n": 1}]'),
        ("a.csv", "text,n\na,1\n\n,\nNA,\n007,3\n"),
        ("a.csv", 'n; Text \n1;a\n2;"NA"\nn; Text \n3;007\n'),
        ("a.csv", 'n, text\n1, a\n2, "NA"\n\ufeffn, text\n3, 007\n'),
        ("a.csv", "sep=;\ntext;n\na;1\nNA;2\n007;3"),
        ("a.csv", "text\na\nNA\n\n007\n"),
        ("a.csv", "text,n\na,1,,\nNA,,,\n007, 3,,\n"),
    ],
)
def test_blank_lines_and_inconsistent_columns(name, content):
    assert tokens_of(write(name, content)) == byte_stream(["a", "NA", "007"])


def test_a_row_that_reads_like_a_one_column_header_is_text():
    assert tokens_of(write("a.csv", "text\na\ntext\n")) == byte_stream(["a", "text"])


@pytest.mark.parametrize("extension", TEXT_FORMATS)
def test_encoding_is_named_and_never_guessed(extension):
    content = serialised(["plain\n", "café\n"], extension)
    clean = tokens_of(write(f"clean.{extension}", content))
    for encoding in "cp1252", "utf-16":
        path = write(f"{encoding}.{extension}", content.encode(encoding))
        assert tokens_of({"path": path, "encoding": encoding}) == clean
        with pytest.raises(UserError, match=rf"{path}: .*not UTF-8.*`encoding`"):
            tokens_of(path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_where_the_encoding_names_the_order(encoding):
    for mark in "", "\ufeff":
        path = write(f"{len(mark)}.txt", f"{mark}café\n".encode(encoding))
        assert tokens_of({"path": path, "encoding": encoding}) == byte_stream(["café\n"])


@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8", "cp1252"), ("utf-16-le", "cp1252"), ("utf-16-be", "utf-16-le")],
)
def test_a_byte_order_mark_that_contradicts_the_encoding_is_refused(saved, named):
    path = write("a.txt", "\ufeffcafé\n".encode(saved))
    with pytest.raises(UserError, match=rf"a\.txt .*{saved.upper()}.*`encoding: {saved[:6]}`"):
        tokens_of({"path": path, "encoding": named})


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_damaged_second_stream_is_not_the_end(compression):
    one, two = map(COMPRESSORS[compression], (b"one ", b"two"))
    with pytest.raises(UserError, match="damaged"):
        tokens_of(write(f"a.txt.{compression}", one + b"XX" + two[2:]))


@pytest.mark.parametrize("zeros", [4, 200_000])
def test_padding_around_the_streams_of_an_xz_file(zeros):
    texts = documents(2000)
    streams = (lzma.compress("".join(half).encode()) for half in (texts[:1000], texts[1000:]))
    path = write("a.txt.xz", b"".join(stream + bytes(zeros) for stream in streams))
    assert tokens_of(path) == byte_stream(["".join(texts)])


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("extension", [*TEXT_FORMATS, "parquet"])
def test_compressed_whole_and_truncated(extension, compression):
    content = Path(write(f"a.{extension}", TEXTS)).read_bytes()
    # Two frames, as parallel compressors and `cat` make.
    packed = b"".join(map(COMPRESSORS[compression], (content[:100], content[100:])))
    assert tokens_of(write(f"a.{extension}.{compression.upper()}", packed)) == expected(extension)
    for _ in range(2):  # the first failure leaves nothing that the second could use
        with pytest.raises(UserError, match=rf"cut\.{extension}\.{compression}.*truncated"):
            tokens_of(write(f"cut.{extension}.{compression}", packed[:-12]))


def test_arrow_files_and_save_to_disk():
    table = pyarrow.table({"n": range(len(TEXTS)), "text": TEXTS})
    with pyarrow.ipc.new_file("a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=5)
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, TEXTS[:2]))
    train.save_to_disk("one", num_shards=3)
    datasets.DatasetDict(train=train, test=test).save_to_disk("both")
    for source in "a.arrow", "one", "one/*.arrow", {"path": "both", "split": "train"}:
        assert tokens_of(source) == byte_stream(TEXTS)
    assert tokens_of("both") == byte_stream(TEXTS[:2])
    with pytest.raises(UserError, match=r"no split 'validation'.*train, test"):
        LilmDataModule(val="both").prepare()


def test_folders_are_read_in_name_order_with_any_mix_of_formats():
    write("c/B.jsonl", TEXTS[1:3])
    write("c/a.py", TEXTS[0])
    write("c/sub/z.parquet", TEXTS[3:])
    Path("c/sub/loop").symlink_to("..")
    assert tokens_of("c") == byte_stream(TEXTS)


def test_column_and_format_options():
    path = write("dump", '{"text": "no", "body": "yes"}\n')
    assert tokens_of({"path": path, "format": "jsonl", "column": "body"}) == byte_stream(["yes"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', r"line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b", "id": 1}\n', r"line 2: no column.*'body', 'id'"),
        ("a.jsonl", '[\n{"text": "a"}\n]', r"line 1: broken JSON.*`format: json`"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', r"line 2: expected text.*found 5"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', r"line 1: .*lone surrogate"),
        ("a.jsonl", '{"text": "a"}\n{"input_ids": [1]}\n', r"both text and token ids"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}]', r"line 3: broken JSON"),
        ("a.json", '[\n{"text": "a"},\n', r"line 3: broken JSON.*closing"),
        ("a.json", '["a"]\n["b"]', r"line 2: broken JSON.*one array"),
        ("a.json", '{"rows": [{"text": "a"}]}', r"line 1: no column.*'rows'"),
        (
            "a.csv",
            "id;body\n1;a\n",
            r"line 1, .*no title: no column 'text'.*'id', 'body'.*`column",
        ),
        ("a.csv", 'id,text\n1,"a\nb"\n2,hello, world\n', r"line 4: broken CSV \(3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,b\n', r"line 3: broken CSV"),
        ("a.csv", "id,text,note\n1,hello, world,\n2,ok,\n", r"line 2: .*4 fields, where line 3"),
        ("a.csv", "id,text,note\n1,ok,,,\n2,hello, world,,,\n", r"line 3: .*double quotes"),
        ("a.csv", "text,text\na,b\n", r"several columns"),
        ("a.parquet", b"PAR1 cut short", r"cannot be read as parquet"),
        ("a.arrow", b"ARROW1 cut short", r"cannot be read as arrow"),
        ("a.txt", b"fine\n" * 100_000 + b"\xe9\n", r"not UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), r"NUL bytes.*`encoding`"),
        ("a.txt", "\n", r"holds no text"),
        ("a.tar.gz", gzip.compress(bytes(257) + b"ustar\0", mtime=0), r"an archive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_the_file_the_line_and_the_fix(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(write(name, content))


def test_a_missing_parquet_column_lists_the_others():
    with pytest.raises(UserError, match=r"a\.parquet: no column 'body'.*\['text'\]"):
        tokens_of({"path": write("a.parquet", TEXTS), "column": "body"})


@pytest.mark.parametrize("path", ["corpus.txt", "corpus", "data/x.jsonl.gz", "here/x", "x/*.txt"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(path):
    Path("here").mkdir()
    with pytest.raises(UserError, match=r"no such file or folder \(looked from"):
        tokens_of(path)


@pytest.mark.parametrize("option", [{"column": "a"}, {"dtype": "uint16"}, {"split": "train"}])
def test_an_option_that_would_do_nothing_is_refused(option):
    with pytest.raises(UserError, match=f"`{next(iter(option))}`.*Remove it"):
        tokens_of({"path": write("a.txt", "a\n"), **option})


@pytest.mark.parametrize("separator", ["<|endoftext|>", "\n", "\n\n", "ab"])
def test_separators_wherever_reads_happen_to_end(separator, monkeypatch):
    rng = random.Random(0)
    for number in range(25):
        monkeypatch.setattr(chunks, "READ_CHARS", rng.randint(1, 20))
        text = "x" + "".join(rng.choices(["a", "b", "é", "\n", " ", "<|", separator], k=60))
        parts = [part.strip("\n") for part in text.split(separator)]
        path = write(f"{number}.txt", text.replace("\n", "\r\n"))
        found = tokens_of({"path": path, "separator": separator})
        assert found == byte_stream(part for part in parts if part.strip())


def test_json_arrays_wherever_reads_happen_to_end(monkeypatch):
    content = json.dumps([{"n": 1.5e10, "text": text, "ok": True} for text in TEXTS], indent=2)
    for size in range(1, 40, 3):
        monkeypatch.setattr(tables, "READ_CHARS", size)
        assert tokens_of(write(f"{size}.json", content)) == byte_stream(TEXTS)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"\n", "\n"),
        (r"\r\n\r\n", "\n\n"),
        (r"\n# ", "\n# "),
        (r"\nPart", "\nPart"),
        (r"\x0c", "\f"),
        (r"\newpage", r"\newpage"),
        (r"\\n", r"\n"),
    ],
)
def test_escapes_in_a_separator_are_read(typed, meant):
    path = write("a.txt", meant.join(["é", "b", "c"]))
    assert tokens_of({"path": path, "separator": typed}) == byte_stream(["é", "b", "c"])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet"])
def test_a_separator_that_never_occurs_is_refused(name):
    source = {"path": write(name, ["a-", "-b"] if name != "a.txt" else "a-b"), "separator": "--"}
    with pytest.raises(UserError, match="separator '--' does not occur"):
        tokens_of(source)
    with pytest.raises(UserError, match="separator '--' does not occur"):
        LilmDataModule(test=source).prepare(part=(0, 2))


@pytest.mark.parametrize(
    "texts",
    [
        ['"Wait, she said', "second row", 'he is 6 ft 2"'],
        ['"Wait," she said', "second row"],
        ['"Wait"', 'he is 6 ft 2"'],
    ],
)
def test_bare_quotes_in_a_tsv_lose_nothing(texts):
    path = write("a.tsv", "id\ttext\n" + "".join(f"x\t{text}\n" for text in texts))
    with pytest.raises(UserError, match=r"a\.tsv, line [23]: .*`format: tsv`"):
        tokens_of(path)
    assert tokens_of({"path": path, "format": "tsv"}) == byte_stream(texts)


def test_quotes_that_join_lines():
    path = write("a.csv", 'id,text\n1,"Wait\n2,more\n3,6 ft 2"\n')
    with pytest.raises(UserError, match=r"line 2: .*joins 3 lines"):
        tokens_of(path)
    assert tokens_of({"path": path, "format": "csv"}) == byte_stream(["Wait\n2,more\n3,6 ft 2"])
    code = ["def f():\n\tpass", 'a "b"']
    assert tokens_of(write("b.tsv", code)) == byte_stream(code)


@pytest.mark.parametrize(
    "name",
    [
        "d.jsonl-00000-of-00002",
        "d.jsonl.gz-00001-of-00002",
        "d.jsonl-00001-of-00002.gz",
        "d.jsonl.1",
        "d.jsonl.aa",
        "d.jsonl.part3",
        "d.jsonl.bak",
        "d.jsonlines",
    ],
)
def test_a_shards_number_does_not_hide_its_format(name):
    content = serialised(TEXTS, "jsonl").encode()
    path = write(name, gzip.compress(content) if ".gz" in name else content)
    assert tokens_of(path) == byte_stream(TEXTS)


def test_an_empty_token_file_beside_text_is_nothing():
    write("c/a.txt", "a\n")
    write("c/b.bin", "")
    assert tokens_of("c") == byte_stream(["a\n"])


def test_a_column_of_records_that_have_none_is_refused():
    with pytest.raises(UserError, match=r"line 1: .*Remove `column`"):
        tokens_of({"path": write("a.jsonl", '"a"\n'), "column": "body"})
