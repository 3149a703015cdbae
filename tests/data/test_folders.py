"""Which files a folder or glob takes in, and files that are not what their names say."""

import gzip
import io
import shutil
import zipfile
from pathlib import Path

import pytest

from lilm_lightning.checkpoints.own_export import GGUF
from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.release.export.destination import staged_export
from lilm_lightning.release.export.stock.modelfile import modelfile
from tests.data.corpora import byte_stream, documents, serialised, tokens_of, write

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"
TEXTS = documents(5)
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
STAND_INS = {
    "git lfs pull": LFS,
    "git annex get": "/annex/objects/MD5E-s12--0123abcd.txt\n",
    "dvc pull": "outs:\n- md5: 0123abcd\n  size: 12\n  path: a.txt\n",
    "web page": "\n<!DOCTYPE html>\n<html><title>Sign in</title></html>\n",
    "shortcut": "[InternetShortcut]\r\nURL=https://example.invalid/a\r\n",
    "error message": "404: Not Found",
}


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return buffer.getvalue()


@pytest.mark.parametrize("source", ["c", "c/**", "c/**/*.py", "c/**/**/*.py"])
def test_a_file_is_read_once_whatever_links_lead_to_it(source):
    write("c/b.py", "b\n")
    write("c/sub/c.py", "c\n")
    write("outside/d.py", "d\n")
    write("beside.py", "not in the corpus\n")
    links = {"a.py": "sub/c.py", "here": ".", "again": ".", "up": "..", "alias": "sub"}
    for name, target in (links | {"x": "../outside", "y": "../outside"}).items():
        Path("c", name).symlink_to(target)
    assert tokens_of(source) == byte_stream(["b\n", "c\n", "d\n"])


def test_globs():
    for name in "a.txt", "b.md", "x/a.txt", "x/y/a.txt", "z/c.txt", ".h/a.txt":
        write(f"c/{name}", name)
    Path("link").symlink_to("c")
    for pattern, names in {
        "c/*.txt": ["a.txt"],
        "link/**/a.txt": ["a.txt", "x/a.txt", "x/y/a.txt"],
        "c/*/a.txt": ["x/a.txt"],
        "c/[yz]": ["z/c.txt"],
        "c/.*/?.txt": [".h/a.txt"],
        "c/*/../b.md": ["b.md"],
    }.items():
        assert tokens_of(pattern) == byte_stream(f"{name}\n" for name in names)


@pytest.mark.parametrize("source", [".", "**/*", "*"])
def test_lilms_own_output_is_no_part_of_a_corpus(source, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(write(tmp_path / "work/a.txt", "a\n")).parent)
    monkeypatch.setenv("LILM_CACHE", "my-cache")
    write("v1/shards/b.txt", "b\n")
    write("z/config.json", '{"text": "c"}')
    expected = byte_stream(["a\n", "b\n", "c"])
    assert tokens_of(source) == expected
    for name in "runs", "full-export", "token-cache":
        shutil.copytree(STORED / name, f"deep/my-{name}")
    shutil.copytree(next(STORED.glob("runs/adamw/*")), "renamed-run")
    for name in "mlflow.db", "mlflow.db.lock", "mlflow.db-journal", "mlartifacts/1/x", "best.ckpt":
        write(name, b"\xff")
    write("slurm-12.out", "step 1")
    write("verdict.html", '<meta name="generator" content="lilm-lightning compare">')
    write("m.Modelfile", modelfile("m.gguf", ByteTokenizer(), 16, "0.30.0"))
    with staged_export(Path("for-ollama"), GGUF) as folder:
        for name in GGUF, "README.md":
            write(folder / name, "x")
    assert tokens_of(source) == expected


def test_settings_are_no_part_of_a_corpus(command, capfd):
    write("experiments/notes.txt", "a\n")
    command("init")
    write("mine.yml", "\ufeff---\r\nsize: 2\r\ndata.train: .\r\n")
    for name in "tiny.yaml", "study.yaml":
        shutil.copy(STORED / name, name)
    with pytest.raises(SystemExit):
        command("fit", "--config=tiny.yaml", "--print_config")
    write("every-key.yaml", capfd.readouterr().out)
    assert tokens_of(".") == byte_stream(["a\n"])
    for source in "experiments/chats/*.py", "tiny.yaml":
        assert len(tokens_of(source)) > 100


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("20240101-120000-123456/a.txt", "a\n"),
        ("x/config.json", '{"export_format": 1, "text": "a\\n"}'),
        ("x/Modelfile", "FROM llama3\n"),
        ("x/map.yaml", "kind: ConfigMap\ndata:\n  train: late\n"),
        ("x/person.yaml", "name: Ada\ntags: [a]\n"),
        ("hardware/gpu.yaml", "vendor: x\n"),
    ],
)
def test_a_users_file_is_not_taken_for_lilms(name, content):
    write(f"c/{name}", content)
    assert tokens_of("c") == byte_stream(["a\n" if name.endswith("json") else content])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.csv", "a.parquet", "a.bin", "a.npy"])
@pytest.mark.parametrize("kind", STAND_INS)
def test_a_file_that_stands_in_for_the_data_is_refused(kind, name):
    write(f"c/{name}", STAND_INS[kind])
    # A format with a syntax of its own needs only its parser to refuse a page or a message.
    is_named = name in ("a.txt", "a.bin") or kind.endswith(("pull", "get"))
    with pytest.raises(UserError, match=f"{name}.*{kind if is_named else ''}"):
        tokens_of("c")


def test_a_pointer_in_place_of_a_tokenizer():
    with pytest.raises(UserError, match="git lfs pull"):
        LilmDataModule(test=write("a.txt", "a"), tokenizer=write("t.json", LFS)).prepare()


@pytest.mark.parametrize("source", ["c", "c/*.txt", "c/b.txt", "*/b.txt"])
@pytest.mark.parametrize("name", [".b.txt.icloud", "b.txt.dvc", "b.txt.crdownload", "b.txt"])
def test_a_file_that_has_not_arrived_is_missed(name, source):
    write("c/a.txt", "a\n")
    if name == "b.txt":
        Path("c/b.txt").symlink_to("gone")
    else:
        write(f"c/{name}", "stub")
    with pytest.raises(UserError, match=r"b\.txt( is not all there|: No such file)"):
        tokens_of(source)


def test_dvcs_note_beside_the_data_is_left_out():
    write("c/a.txt.dvc", STAND_INS["dvc pull"])
    write("c/a.txt", "a\n")
    assert tokens_of("c") == byte_stream(["a\n"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", serialised(TEXTS, "jsonl"), "looks like jsonl"),
        ("shard_07", '{"body": "a"}\n{"body": "b"}\n', "looks like jsonl"),
        ("a.dat", serialised(TEXTS, "json"), "looks like json"),
        ("a.json.txt", '[\n {\n  "instruction": "a",\n  "output": "b"\n }\n]', "looks like json"),
        ("chats", '[{"id": 1, "conversations": []}]', "looks like json"),
        ("train", f'{{"body": "{"word " * 1000}"}}\n' * 2, "looks like jsonl"),
        ("a.txt", "Found. Redirecting to https://example.invalid/a", "error message"),
        ("a.txt", "429: Too Many Requests", "error message"),
        ("a.csv", "503 Service Unavailable\n", "no column"),
        ("a.txt", f"../../blobs/{'ab' * 32}", "a link"),
        ("a.txt", serialised(TEXTS, "tsv"), "looks like csv"),
        ("a.bin", "plain words in a file " * 10, "looks like text"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "not UTF-8"),
        ("a.bin", gzip.compress(b"\1\0", mtime=0), "compressed"),
        ("a.txt.gz", gzip.compress(LFS.encode(), mtime=0), "git lfs pull"),
        ("a.txt.gz", "not compressed", "rename it"),
        ("a.csv", zipped(), "(not UTF-8|header)"),
        ("pytorch_model.bin", zipped(), "an archive"),
        ("a.txt", "%PDF-1.4\n1 0 obj\n", "binary document"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_content_that_contradicts_its_name_is_refused(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(write(name, content))


def test_content_is_judged_in_its_own_encoding():
    path = write("a.txt", serialised(TEXTS, "jsonl").encode("utf-16"))
    with pytest.raises(UserError, match="looks like jsonl"):
        tokens_of({"path": path, "encoding": "utf-16"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "451: Fahrenheit\n"),
        ("a.txt", "429: Too Many Requests\nis what a busy server says.\n"),
        ("a.txt", "../configure && make\n"),
        ("a.js.map", f'{{"version":3,"mappings":"{"AAAA," * 1000}"}}\n'),
    ],
    ids=lambda value: value[:20],
)
def test_text_that_only_starts_like_something_else_is_read(name, text):
    assert tokens_of(write(name, text)) == byte_stream([text])


def test_markup_is_text_where_the_name_or_the_user_says_so():
    page = "<html>a</html>\n"
    for source in write("a.html", page), {"path": write("a.txt", page), "format": "text"}:
        assert tokens_of(source) == byte_stream([page])
