"""What has changed under the same settings since a run: its text, its first weights, its code."""

from lilm_lightning.errors import DamagedFile, warn_once
from lilm_lightning.escaping import printable
from lilm_lightning.runs.code_secrets import is_same_code, strip_code
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment
from lilm_lightning.runs.original import Original
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.user_code import code_hashes
from lilm_lightning.start.request import Request


def warn_of_changes(request: Request, experiment: Experiment) -> list[str]:
    """Say what has changed since each run whose config.yaml the command was given."""
    lines = []
    for file in request.line.files:
        run = RunFolder(file.parent)
        if file != run.config_path or not (run.path / "run.json").is_file():
            continue
        try:
            original = Original.of_folder(run)
        except DamagedFile as error:  # Its config.yaml is still as good as any other.
            warn_once(str(error).splitlines()[0])
            continue
        if original.facts.command != "fit":
            continue
        changes = []
        if _asks_for_same_tokens(original, experiment):
            changes += changed_data(original.facts, experiment.facts)
        if request.weights and not has_same_weights(original, request.weights.fingerprint()):
            changes.append(f"model.init_from: {request.weights} has other weights")
        edits = edited_files(original, request.code)
        changes += edits or [f"{key}: its source code" for key in edited_code(original, experiment)]
        if changes:
            lines.append(f"warning: This does not repeat {run.path}, as these have changed since:")
            lines += [f"  {printable(change)}" for change in changes]
            if edits:
                lines.append("`lightning reproduce` trains it with the code that it kept.")
    return lines


def _asks_for_same_tokens(original: Original, experiment: Experiment) -> bool:
    """False if the command itself holds out other text, by a setting or by its first weights."""
    then, now = original.settings, experiment.settings
    keys = ("val_fraction", "val_max_bytes")
    adds_weights = now["model"]["init_from"] and not then.get("model", {}).get("init_from")
    return not adds_weights and all(then.get("data", {}).get(k) == now["data"][k] for k in keys)


def changed_data(then: RunFacts, now: RunFacts) -> list[str]:
    """Name each source whose tokens differ. A source that has only moved is the same."""
    if then.tokenizer_fingerprint not in (None, now.tokenizer_fingerprint):
        return ["data.tokenizer: other entries or control tokens. For bpe:SIZE, look at data.train"]
    changes, named = [], set[str]()
    for split in then.fingerprints | now.fingerprints:
        before, after = (facts.fingerprints.get(split, {}) for facts in (then, now))
        key = "data.val" if split == "answers" else f"data.{split}"
        if len(before) != len(after):
            were, are = (", ".join(sources) or "none" for sources in (before, after))
            changes.append(f"{key}: its sources were {were}, and are now {are}")
            named |= before.keys()
            continue
        for (name, old), new in zip(before.items(), after.values(), strict=True):
            if old != new and name not in named:  # A hold-out changes along with its source.
                changes.append(f"{key}: the source {name} has other tokens")
                named.add(name)
    return changes


def has_same_weights(original: Original, fingerprint: str) -> bool:
    """Whether the run began with these weights. True if it did not record which."""
    return original.facts.init_from_fingerprint in (None, fingerprint)


def edited_files(original: Original, code: dict[str, bytes]) -> list[str]:
    """Name each of these files that differs from the run's copy in more than comments."""
    kept = original.recipe.code if original.recipe else {}
    return [
        f"{name}: its code was edited"
        for name, content in code.items()
        if name in kept and not is_same_code(kept[name], strip_code(content))
    ]


def edited_code(original: Original, experiment: Experiment) -> list[str]:
    """List the settings whose classes have another hash than the run recorded."""
    then, now = original.facts.code, code_hashes(experiment.settings, [original.facts])
    return [key for key in then if now.get(key, then[key]) != then[key]]
