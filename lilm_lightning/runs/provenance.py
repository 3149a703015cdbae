"""What a run was made with, beside its settings."""

import json
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, packages_distributions, version
from pathlib import Path

_LIBRARIES = (
    "lilm-lightning",
    "torch",
    "lightning",
    "jsonargparse",
    "torchmetrics",
    "datasets",
    "tokenizers",
    "numpy",
)


def software_tags() -> dict[str, str]:
    tags = {"version.python": platform.python_version()}
    tags |= {f"version.{name}": version(name) for name in _LIBRARIES}
    tags |= _git_tags(Path.cwd(), "git")
    package = Path(__file__).parents[1]
    if (package.parent / ".git").exists():
        tags |= _git_tags(package, "lilm.git")
    else:
        origin = json.loads(distribution("lilm-lightning").read_text("direct_url.json") or "{}")
        if "vcs_info" in origin:
            tags["lilm.git.commit"] = origin["vcs_info"]["commit_id"]
    if commit := tags.get("git.commit", tags.get("lilm.git.commit")):
        tags["mlflow.source.git.commit"] = commit
    return tags


def library_versions() -> dict[str, str]:
    """Give the version of each library that has been imported, by the user's code too."""
    by_module = packages_distributions()
    imported = (names for module, names in by_module.items() if module in sys.modules)
    names = {*_LIBRARIES, *(name for names in imported for name in names if name)}
    versions = {}
    # One spelling for each, as pip has it.
    for name in sorted({re.sub(r"[-_.]+", "-", name).lower() for name in names}):
        with suppress(PackageNotFoundError):  # What an interrupted pip has left stops no run.
            versions[name] = version(name)
    return versions


def _git_tags(folder: Path, prefix: str) -> dict[str, str]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    if not shutil.which("git") or not (commit := git("rev-parse", "--verify", "-q", "HEAD")):
        return {}
    dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    return {f"{prefix}.commit": commit, f"{prefix}.dirty": str(dirty).lower()}
