"""What lilm keeps in a GGUF for itself: the config, the tokenizer and the history.

llama.cpp's own keys cannot say all that they do. The record is one more key, which runtimes pass
over. It is compressed JSON, as a tokenizer would otherwise add megabytes.
"""

import base64
import json
import zlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lilm_lightning.errors import UserError

if TYPE_CHECKING:
    from gguf import GGUFReader

RECORD_KEY = "lilm.record"


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def pack_record(record: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(record).encode(), 9)).decode()


def read_gguf(path: Path) -> tuple["GGUFReader", dict[str, Any]]:
    """Open one of our GGUF files, and give it with its record. Any other is refused."""
    stat = path.stat()
    return _read(path, stat.st_ino, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=1)  # The reader takes seconds for a large vocabulary.
def _read(path: Path, *_version: int) -> tuple["GGUFReader", dict[str, Any]]:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path)
        if field := reader.get_field(RECORD_KEY):
            return reader, dict(json.loads(zlib.decompress(base64.b64decode(field.contents()))))
    except Exception as error:  # The reader checks little, so damage can raise anything.
        raise UserError(f"Cannot read {path} as a GGUF ({error}).\nCopy it again.") from error
    raise UserError(
        f"{path} is a GGUF without lilm's record of its model, so another program wrote it, or "
        "an earlier release.\nGive the run or the Hugging Face model that it came from, or export "
        "that again."
    )
