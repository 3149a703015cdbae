"""Find the tokenizer that `data.tokenizer` names: in a file, in a folder or on the Hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lilm_lightning.data.read.hub import ask_hub, is_hub_name, warn_if_moved
from lilm_lightning.data.read.impostors import refuse_impostor
from lilm_lightning.data.token_cache import cache_root, cached, digest
from lilm_lightning.data.tokens.tokenizer import HuggingFaceTokenizer, Tokenizer
from lilm_lightning.errors import UserError

EOT_TOKEN = "<|endoftext|>"
_USUAL_EOT_TOKENS = (EOT_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = "Give `bytes`, `bpe:SIZE`, a Hub model or the path of a tokenizer.json."


def load_pretrained(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    if path.is_file():
        return _from_file(path)
    repo, _, revision = name.partition("@")
    if path.suffix.lower() == ".json" or not is_hub_name(repo):
        raise UserError(f"data.tokenizer: no such file: {path}. {_CHOICES}")
    # The first download is kept, so later runs need no network and see no change on the Hub.
    record = cache_root() / "tokenizers" / f"{digest(name)}.json"
    state = cached(record, lambda: _download(repo, revision or None))
    if "commit" in state:
        warn_if_moved(record, repo, "model", revision or None, state["commit"])
    return Tokenizer.from_state(state)


def _download(repo: str, revision: str | None) -> dict[str, Any]:
    from huggingface_hub import errors, hf_hub_download

    def download() -> Path:
        path = Path(hf_hub_download(repo, "tokenizer.json", revision=revision))
        with suppress(errors.RemoteEntryNotFoundError):
            # The folder is named after the commit, which keeps the two files a pair.
            hf_hub_download(repo, "tokenizer_config.json", revision=path.parent.name)
        return path

    what = f"data.tokenizer: cannot get the tokenizer.json of {repo}"
    path = ask_hub(download, repo, what, _CHOICES)
    return _from_file(path).state() | {"commit": path.parent.name}


def _from_file(path: Path) -> Tokenizer:
    refuse_impostor(f"data.tokenizer: {path}", path.read_bytes(), "json", True, False)
    try:
        spec = json.loads(path.read_bytes())
        # Spelt one way, so that the fingerprint ignores how the file was saved.
        definition = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        return HuggingFaceTokenizer(definition, _eot_token(spec, path))
    except Exception as error:  # `tokenizers` raises the base class
        raise UserError(f"data.tokenizer: {path} is not a tokenizer.json ({error}).") from None


def _eot_token(spec: dict[str, Any], path: Path) -> str:
    config = path.with_name("tokenizer_config.json")
    if config.is_file() and (token := json.loads(config.read_bytes()).get("eos_token")):
        return str(token["content"] if isinstance(token, dict) else token)
    added = {token["content"] for token in spec.get("added_tokens", [])}
    return next((token for token in _USUAL_EOT_TOKENS if token in added), EOT_TOKEN)
