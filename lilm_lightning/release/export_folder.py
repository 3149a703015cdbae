"""A Hugging Face model folder. Writing it needs no transformers."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

import lilm_lightning.model
from lilm_lightning.atomic import PARTIAL_SUFFIX, explain_write_errors
from lilm_lightning.checkpoints import lineage
from lilm_lightning.errors import UserError
from lilm_lightning.release.generation import DEFAULT_NEW_TOKENS
from lilm_lightning.release.model_card import model_card
from lilm_lightning.release.tokenizer_files import tokenizer_files
from lilm_lightning.release.trained import TrainedModel

FORMAT = 2
TRANSFORMERS = "transformers>=5.27,<6"

_PACKAGE = lilm_lightning.model.__name__
_WEIGHTS = "model.safetensors"
_CHECKSUMS = "SHA256SUMS"
_STAGE_PREFIX = ".lilm-export-"


def export(trained: TrainedModel, out: Path) -> None:
    """`out` must be new, empty, or an untouched export of the same weights."""
    tokenizer = tokenizer_files(trained.tokenizer, trained.model.config.max_seq_len)
    eot_id = trained.tokenizer.eot_id
    special_ids = {"bos_token_id": eot_id, "eos_token_id": eot_id, "pad_token_id": tokenizer.pad_id}
    texts = {
        **_code(trained),
        **tokenizer.texts,
        "README.md": model_card(trained, TRANSFORMERS),
        "generation_config.json": _json(special_ids | _generation_config(trained)),
        "config.json": _json(_config(trained) | special_ids),
    }
    files = {name: text.encode() for name, text in texts.items()}
    if history := lineage.for_export(trained.checkpoint):
        files = {"history.json": history, **files}
    weights = {f"model.{key}": t.contiguous() for key, t in trained.model.state_dict().items()}
    with explain_write_errors(out):
        is_new, earlier = not out.exists(), _earlier_export(out)
        out.mkdir(parents=True, exist_ok=True)
        try:
            # Inside, since `out` may be a mount point or the working folder.
            with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, _STAGE_PREFIX, out) as staged:
                checksums = _write(Path(staged), weights, files)
                if earlier and earlier.get(_WEIGHTS) != checksums[_WEIGHTS]:
                    raise _occupied(out, "another model")
                # config.json goes last, as nothing loads the folder without it.
                for name in (_CHECKSUMS, _WEIGHTS, *files):
                    Path(staged, name).replace(out / name)
            for name in earlier.keys() - checksums.keys():
                (out / name).unlink(missing_ok=True)
        finally:
            if is_new:
                with suppress(OSError):
                    out.rmdir()


def _write(folder: Path, weights: dict[str, Any], files: dict[str, bytes]) -> dict[str, str]:
    for name, content in files.items():
        (folder / name).write_bytes(content)
    try:
        save_file(weights, folder / _WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors leaves its file readable by the owner alone.
    shutil.copymode(folder / "config.json", folder / _WEIGHTS)
    checksums = {name: _checksum(folder / name) for name in (_WEIGHTS, *files)}
    lines = (f"{checksum}  {name}\n" for name, checksum in checksums.items())
    (folder / _CHECKSUMS).write_bytes("".join(lines).encode())
    return checksums


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _earlier_export(out: Path) -> dict[str, str]:
    """The checksums of the files at `out`, if an export wrote each of them just as it is."""
    if not out.exists():
        return {}
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a new folder.")
    listed = {}
    if (out / _CHECKSUMS).is_file():
        lines = (out / _CHECKSUMS).read_text(errors="replace").splitlines()
        listed = {name: checksum for checksum, _, name in (line.partition("  ") for line in lines)}
    found = {}
    for path in sorted(out.iterdir()):
        is_listing = path.name == _CHECKSUMS and _WEIGHTS in listed
        if is_listing or path.name.startswith(_STAGE_PREFIX):
            continue
        if not (path.name in listed and path.is_file() and _checksum(path) == listed[path.name]):
            raise _occupied(out, f"{path.name}, which is not as an export wrote it")
        found[path.name] = listed[path.name]
    return found | {_WEIGHTS: listed[_WEIGHTS]} if _WEIGHTS in listed else found


def _occupied(out: Path, content: str) -> UserError:
    return UserError(f"{out} holds {content}.\nGive --out a new or empty folder.")


def _code(trained: TrainedModel) -> dict[str, str]:
    """The files of model/ as they are, and the wrapper, which finds them beside it."""
    for layer in trained.model.layers:
        if not type(layer).__module__.startswith(f"{_PACKAGE}."):
            raise UserError(
                f"The mixer {type(layer).__name__} is defined outside {_PACKAGE}, so an export "
                "cannot carry it.\nMove it there, and import it in network.py."
            )
    sources = sorted(Path(lilm_lightning.model.__file__).parent.glob("[!_]*.py"))
    wrapper = Path(__file__).with_name("modeling_lilm.py")
    files = {path.name: path.read_text(encoding="utf-8") for path in (*sources, wrapper)}
    files[wrapper.name] = files[wrapper.name].replace(f"from {_PACKAGE}.", "from .")
    return files


def _config(trained: TrainedModel) -> dict[str, Any]:
    return {
        "model_type": "lilm",
        "architectures": ["LilmForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_lilm.LilmPreTrainedConfig",
            "AutoModelForCausalLM": "modeling_lilm.LilmForCausalLM",
        },
        "export_format": FORMAT,
        "tokenizer_fingerprint": trained.tokenizer.fingerprint,
        "dtype": "float32",
        **asdict(trained.model.config),
    }


def _generation_config(trained: TrainedModel) -> dict[str, Any]:
    """The defaults of `lightning generate`. transformers' own would keep the top 50 tokens."""
    config = trained.model.config
    unused = list(range(trained.tokenizer.vocab_size, config.vocab_size))
    return {
        "do_sample": True,
        "top_k": 0,
        # Not max_length, for which transformers warns at every call that gives max_new_tokens.
        "max_new_tokens": min(DEFAULT_NEW_TOKENS, max(config.max_seq_len // 2, 1)),
        "suppress_tokens": unused or None,
    }


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"
