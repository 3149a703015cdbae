"""A model on the Hub: telling its name from a local one, and fetching the files of one commit."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lilm_lightning.data.read.hub import ask_hub, download_if_there, is_hub_name
from lilm_lightning.data.token_cache import cache_root, cached, digest, write_record
from lilm_lightning.errors import UserError

_FILE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".gguf", ".json", ".yaml")
_RUN_FOLDER = re.compile(r"\d{8}-\d{6}.*|checkpoints")
_FIX = "Check the name and the network. A private or gated model needs `hf auth login`."


def is_hub_model(name: str, root: Path) -> bool:
    """Whether a name reads OWNER/NAME, and does not look like the path of a run or a file."""
    repo, has_revision, _ = name.partition("@")
    owner, _, rest = repo.partition("/")
    if Path(name).exists() or not (rest and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII)):
        return False
    if has_revision:
        return True
    is_among_runs = any((folder / owner).is_dir() for folder in (root, root / "studies"))
    is_path = rest.lower().endswith(_FILE_SUFFIXES) or _RUN_FOLDER.fullmatch(rest)
    return is_hub_name(repo) and not (owner in ("runs", root.name) or is_among_runs or is_path)


@dataclass
class HubModel:
    repo: str
    commit: str
    #: The files that the commit is known not to have.
    absent: list[str]

    @classmethod
    def resolve(cls, name: str) -> Self:
        """Pin a name to a commit. That of the first use is kept, so later ones need no network."""
        repo, _, revision = name.partition("@")

        def first_look() -> dict[str, Any]:
            config = _download(repo, "config.json", revision or None)
            if config is None:
                raise UserError(f"There is no run at {name}, and no such model on the Hub.\n{_FIX}")
            return {"commit": config.parent.name}

        commit = cached(_record(name), first_look)["commit"]
        return cls(repo, commit, cached(_record(repo, commit), lambda: {"absent": []})["absent"])

    def __str__(self) -> str:
        return f"{self.repo}@{self.commit}"

    def file(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        if name in self.absent:
            return None
        if isinstance(kept := try_to_load_from_cache(self.repo, name, revision=self.commit), str):
            return Path(kept)
        if name.endswith(".safetensors"):
            print(f"Fetching {name} of {self.repo}.", file=sys.stderr)
        if not (path := _download(self.repo, name, self.commit)):
            self.absent.append(name)
            write_record(_record(self.repo, self.commit), {"absent": self.absent})
        return path


def _record(*key: str) -> Path:
    return cache_root() / "models" / f"{digest(*key)}.json"


def _download(repo: str, name: str, revision: str | None) -> Path | None:
    what = f"There is no run at {repo}, and its {name} cannot be had from the Hub"
    return ask_hub(lambda: download_if_there(repo, name, revision), repo, what, _FIX)
