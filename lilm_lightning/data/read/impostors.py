"""Files that only stand in for their data, or that hold something else than their name says."""

import re
from http import HTTPStatus
from pathlib import Path

from lilm_lightning.data.read.forms import TURN_COLUMNS
from lilm_lightning.data.read.source import Format
from lilm_lightning.errors import UserError

HEAD_BYTES = 4096

_AGAIN = "Download the file itself again."
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\s+(ext-.*\s+)*oid ": (
        "a Git LFS pointer, not the data. Run `git lfs pull`."
    ),
    rb"# xet version \d": f"a Xet pointer, not the data. {_AGAIN}",
    rb"\S*/annex/objects/\S+\s*\Z": "a git-annex pointer, not the data. Run `git annex get`.",
    rb"((md5|wdir|frozen): .*\s+)*(deps:[\s\S]*)?outs:\s+- (md5|hash|etag|size|path): ": (
        "a DVC pointer, not the data. Run `dvc pull`, and name the data itself."
    ),
    rb"\[InternetShortcut\]|L\0\0\0\x01\x14\x02\0|XSym\n\d{4}\n|book\0\0\0\0mark\0"
    rb'|\{\s*"(":\s*"WARNING! DO NOT EDIT|url":\s*"https://docs\.google\.com/)': (
        "a shortcut, not the data. Copy or download what it points to."
    ),
}
_STATUS = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= 300).encode()
_ERROR_MESSAGE = re.compile(
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>|\{\s*\"error\"\s*:.*\}\s*\Z"
    rb"|(40\d: [\w ]+|(Entry|Repository|Revision) not found|Invalid username or password\."
    rb"|[345]\d\d:? (%b)|(%b)\. Redirecting to \S+"
    rb"|Access to (dataset|model) \S+ is restricted.*)\s*\Z" % (_STATUS, _STATUS)
)
# Git without links writes their target, and no line break.
_LINK = re.compile(rb"(\.\./)+[!-~]{1,255}\Z")
_WEB_PAGE = re.compile(rb"(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype html|html[\s>])", re.I)
_ARCHIVE = "an archive of several files (or a spreadsheet or a saved model). Unpack or convert it."
_BINARY = {
    rb"\x1f\x8b\x08": "compressed with gzip. Add .gz to its name.",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Add .zst to its name.",
    rb"\xfd7zXZ\0": "compressed with xz. Add .xz to its name.",
    rb"BZh\d1AY&SY": "compressed with bzip2. Add .bz2 to its name.",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it first.",
    rb"PK\x03\x04|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|(?s:.{257})ustar[\0 ]": _ARCHIVE,
    rb"%PDF-\d|\{\\rtf1|\xd0\xcf\x11\xe0": "a PDF or office document. Save its text as .txt.",
    rb"\x80[\x04\x05]\x95|\x89HDF\r\n|SQLite format 3\0|(?s:.{4})\0{4}\{\"[\w.]+\":": (
        "a pickle, database, HDF5 or safetensors file. Save its text or ids in another format."
    ),
}
_SIGNATURES: dict[Format, bytes] = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0\0",
    "npy": rb"\x93NUMPY",
}
_COLUMNS = ("text", "input_ids", *TURN_COLUMNS, "instruction", "prompt", "chosen", "role")
_KEY = rb'"(%b)"\s*:' % "|".join(_COLUMNS).encode()
# The second record is out of sight. Source maps and the like start in the same way.
_LONG_RECORD = re.compile(rb'\{ ?"[^"\n]+": ?.{3900}')
_TABLES: dict[Format, bytes] = {
    "jsonl": rb'\{ ?".*\}\s*\n\{ ?"|\{ ?(".*)?' + _KEY,
    "json": rb"(\[\s*)+\{[^\]]*" + _KEY + rb"|\{\s+" + _KEY,
    "csv": rb'(?=.*[,;\t])([\w"]*[,;\t])*"?text"?([,;\t][\w"]+)*\r?\n',
}


def refuse_impostor(
    file: str,
    head: bytes,
    read_as: Format,
    is_named: bool,
    may_be_markup: bool,
    may_be_code: bool = False,
) -> None:
    """Judge a file by its first bytes. `is_named` says that the user gave the format."""
    text = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, what in _STAND_INS.items():
        if re.match(pattern, text):
            raise UserError(f"{file} is {what}")
    if is_named and read_as in ("text", "bin"):
        return
    insist = f" To read it as it stands, set `format: {read_as}`." * (read_as in ("text", "bin"))
    is_record = read_as in ("json", "jsonl") and text.startswith(b"{")
    if _ERROR_MESSAGE.match(text) and not is_record:
        raise UserError(f"{file} is a server's error message, not the data. {_AGAIN}{insist}")
    if _WEB_PAGE.match(text) and not may_be_markup:
        raise UserError(f"{file} is a web page, such as an error or a login. {_AGAIN}{insist}")
    if _LINK.match(text) and not may_be_markup:
        raise UserError(
            f"{file} is a link that was saved as text, not the data. "
            f"Copy what it points to.{insist}"
        )
    for pattern, what in _BINARY.items():
        if re.match(pattern, head):
            raise UserError(f"{file} is {what}")
    found = [name for name, pattern in _SIGNATURES.items() if re.match(pattern, head)]
    if read_as == "text":
        found += [name for name, pattern in _TABLES.items() if re.match(pattern, text)]
        if _LONG_RECORD.match(text) and not may_be_code:
            found.append("jsonl")
    # Two letters make a valid id in most vocabularies.
    if read_as == "bin" and len(head) >= 64 and _is_text(head):
        found.append("text")
    if found and found[0] != read_as and (read_as, found[0]) != ("bin", "npy"):
        raise UserError(
            f"{file} would be read as {read_as}, but looks like {found[0]}. "
            f"Rename it, or set the source's `format: {found[0]}`.{insist}"
        )


def _is_text(head: bytes) -> bool:
    text = head.decode(errors="replace")[:-1]  # the last character may be cut
    return not re.search("[\0-\x08\x0e-\x1f\ufffd]", text) and bool(re.search(r"\w\s\w", text))


def stands_in_for(name: str) -> str | None:
    """The name of the file whose place this one keeps until it has been downloaded."""
    found = re.fullmatch(
        r"\.(.+)\.icloud|(.+)\.(?:dvc|crdownload|aria2)"
        r"|(.+\.\w+)\.(?:cloud|nextcloud|owncloud|part|download|incomplete)",
        name,
    )
    return found and found[found.lastindex or 0]


def explain_absence(path: Path) -> None:
    """Raise if something shows why there is no file at `path`."""
    if path.is_symlink() and not path.exists():
        fix = "Run `git annex get`" if "annex" in str(path.readlink()) else "Mend or remove it"
        raise UserError(f"{path} is a broken link to {path.readlink()}. {fix}.")
    for other in path.parent.iterdir() if path.parent.is_dir() else ():
        if stands_in_for(other.name) == path.name:
            fix = "Run `dvc pull`" if other.suffix == ".dvc" else "Finish its download"
            raise UserError(f"{path} is not all there: {other.name} only stands in for it. {fix}.")
