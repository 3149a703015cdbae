"""Reading a checkpoint file, which has one format for every strategy, and checking it."""

import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

from lilm_lightning.errors import DamagedFile, UserError

WEIGHTS_ALONE = "Give it as --model.init_from to fit, validate or test. Others need the run."
# Checksums are most of the time that a large file takes to open, and zlib lets go of the GIL.
_THREADS = 8


def read_torch_file(path: Path) -> Any:
    """Load a file of `torch.save` without running any code in it.

    Tensors are mapped, not read, so a rank's memory holds only the parts that it takes.
    """
    import torch  # `compare` finds runs through this file, and reads no weights.

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        stat = path.stat()
        _verify_checksums(path, stat.st_mtime_ns, stat.st_size)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than tensors and plain values, so loading it could run code.\n"
            "Save only the model's state_dict()."
        ) from error
    except Exception as error:  # A flipped bit in a zip's index can raise nearly anything.
        if isinstance(error, MemoryError) or "Cannot allocate memory" in str(error):
            raise  # The file may be sound, and must not be passed over.
        raise DamagedFile(
            f"{path} is damaged, or is not a checkpoint ({error}).\nUse an earlier checkpoint."
        ) from error


@lru_cache(maxsize=8)
def _verify_checksums(path: Path, *_version: int) -> None:
    # torch writes a checksum for each tensor, but does not look at it when loading.
    def verify(share: int) -> None:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist()[share::_THREADS]:
                with archive.open(entry) as file:
                    while file.read(2**20):  # At its end, a wrong checksum raises.
                        pass

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(verify, range(_THREADS)))


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and "lilm" in content


def read_checkpoint(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = read_torch_file(path)
    if not is_checkpoint(content):
        raise UserError(f"{path} is not a lilm_lightning checkpoint.\n{WEIGHTS_ALONE}")
    return content


def is_damaged(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except DamagedFile:
        return True
    return False
