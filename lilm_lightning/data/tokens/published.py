"""Load a published tokenizer and its chat template, from a file, a folder or the Hub.

The first download is kept, so later runs need no network and see no change on the Hub.
"""

import json
import re
from pathlib import Path
from typing import Any

from lilm_lightning.data.read.files import refuse_pointer
from lilm_lightning.data.read.hub import ask_hub, download_if_there, is_hub_name
from lilm_lightning.data.token_cache import cache_root, cached, digest
from lilm_lightning.data.tokens import migrate
from lilm_lightning.data.tokens.chat_export import template_of_export
from lilm_lightning.data.tokens.chat_template import ChatTemplate
from lilm_lightning.data.tokens.gguf_record import is_gguf, read_gguf
from lilm_lightning.data.tokens.tokenizer import EOT_TOKEN, HuggingFaceTokenizer, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

_USUAL_EOT_TOKENS = (EOT_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
#: In an export, the tokenizer as it was trained. tokenizer.json has the same ids, but a pad token.
ORIGINAL_TOKENIZER = "tokenizer_original.json"
_CHOICES = "Give `bytes`, `bpe:SIZE`, a Hub model or the path of a tokenizer.json."
# Jinja drops one final line break itself. Any more after plain text may be meant.
_AFTER_THE_END = re.compile(r"(?<=[%#}]\})\s+\Z|(?<!\n)\n\Z")


def load_pretrained(name: str) -> Tokenizer:
    """Load the tokenizer that `data.tokenizer` names."""
    path = Path(name).expanduser()
    if is_gguf(path):
        return Tokenizer.from_state(read_gguf(path)[1]["tokenizer"])
    if path.is_dir():
        path /= "tokenizer.json"
    if path.is_file():
        return _from_file(path)
    repo, _, revision = name.partition("@")
    if path.suffix.lower() == ".json" or not is_hub_name(repo):
        raise UserError(f"data.tokenizer: no such file: {redact(name)}. {_CHOICES}")
    record = cache_root() / "tokenizers" / f"{digest(name)}.json"
    state = cached(record, lambda: _download(repo, revision or None))
    if "own_template" not in state:
        commit = state.get("commit", revision or None)
        state = migrate.add_template(
            record, repo, lambda: template_beside(_fetch(repo, commit).with_name(_CONFIG))
        )
    return Tokenizer.from_state(state)


def _download(repo: str, revision: str | None) -> dict[str, Any]:
    what = f"data.tokenizer: cannot get the tokenizer.json of {repo}"
    path = ask_hub(lambda: _fetch(repo, revision), repo, what, _CHOICES)
    return {"own_template": None, **_from_file(path).state(), "commit": path.parent.name}


def _fetch(repo: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(repo, "tokenizer.json", revision=revision))
    for name in _CONFIG, _TEMPLATE:
        # The folder is named after the commit, which keeps the files a set.
        download_if_there(repo, name, path.parent.name)
    return path


def _from_file(path: Path) -> Tokenizer:
    refuse_pointer(f"data.tokenizer: {path}", path.read_bytes())
    template = template_beside(path.with_name(_CONFIG))
    try:
        spec = json.loads(path.read_bytes())
        # Spelt one way, so that the fingerprint ignores how the file was saved.
        definition = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        config = _json_if_there(path.with_name(_CONFIG))
        original = _json_if_there(path.with_name(ORIGINAL_TOKENIZER))
        if original and original["exported_as"] == digest(spec):  # Or it has been edited since.
            tokenizer = Tokenizer.from_state(original["state"])
        else:
            tokenizer = HuggingFaceTokenizer(definition, _eot_token(spec, config))
        if ends := config.get("lilm_ends"):  # An export of a model that was imported.
            tokenizer.end_tokens, tokenizer.closing_token = tuple(ends["all"]), ends["closing"]
    except Exception as error:  # `tokenizers` raises the base class
        raise UserError(f"data.tokenizer: {path} is not a tokenizer.json ({error}).") from None
    tokenizer.own_template = template
    return tokenizer


def original_record(tokenizer: Tokenizer, exported_json: str) -> dict[str, Any]:
    """Give the content of ORIGINAL_TOKENIZER. The template stays in the export's own files."""
    state = tokenizer.state() | {"chat": None, "own_template": None}
    return {"exported_as": digest(json.loads(exported_json)), "state": state}


def _json_if_there(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def template_beside(config_path: Path) -> ChatTemplate | None:
    """Read the chat template in a tokenizer_config.json, or in the file that goes with it."""
    try:
        return _template_in(_json_if_there(config_path), config_path.with_name(_TEMPLATE))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks a key {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{config_path} is not a tokenizer's config ({cause}).") from None


def _template_in(config: dict[str, Any], file: Path) -> ChatTemplate | None:
    source = template_source(file) if file.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = {one["name"]: one["template"] for one in source}
    if isinstance(source, dict):
        source = source.get("default")
    tokens = {name: config.get(f"{name}_token") for name in ("bos", "eos", "pad", "unk", "sep")}
    variables = {f"{name}_token": _spelt(token) for name, token in tokens.items() if token}
    if source and (ours := config.get("lilm")):  # An export knows its tokens' roles.
        return template_of_export(source, ours)
    # An empty file is a faulty template, where no file means that there is none.
    return ChatTemplate(source or "", variables) if source or file.is_file() else None


def _spelt(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _eot_token(spec: dict[str, Any], config: dict[str, Any]) -> str:
    # The `eos_token` of a chat model's export ends a turn, and not a text.
    if token := config.get("bos_token" if "lilm" in config else "eos_token"):
        return _spelt(token)
    added = {token["content"] for token in spec.get("added_tokens", [])}
    return next((token for token in _USUAL_EOT_TOKENS if token in added), EOT_TOKEN)


def template_source(path: Path) -> str:
    """Read a chat template's file, without what an editor has added to it."""
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        raise UserError(f"The chat template {path} is not UTF-8. Save it as that.") from None
    return _AFTER_THE_END.sub("", re.sub(r"\r\n?", "\n", text))
