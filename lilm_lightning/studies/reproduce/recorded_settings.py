"""The settings that a reproduction takes from a record, which may be anyone's.

A record says what to train. It never says on which devices, or where to write, log or upload.
Whatever in it can run code is taken only from the user's own run, or with --trust_code.
"""

import copy
from collections.abc import Collection
from typing import Any

from lilm_lightning.config.layers import as_list, class_paths, class_specs
from lilm_lightning.config.metrics import OUR_SCORERS
from lilm_lightning.config.settings import FIELDS, SECTIONS, has_role
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.runs import recipe, trust
from lilm_lightning.runs.original import Original
from lilm_lightning.start import inheritance

# A result depends on these, though a checkpoint passes them on only to its owner.
_LOCAL_BUT_NEEDED = ("trainer.callbacks", "evaluate.include_path")
# A flag that replaces one of these leaves nothing of the record's value to be trusted.
_REPLACEABLE = (*_LOCAL_BUT_NEEDED, "evaluate.answers")
_OUR_CLASSES = ("lilm_lightning.", "torch.optim.")


def is_own(original: Original) -> bool:
    """Whether the user ran these very settings and this very code."""
    if kept := original.recipe:
        return trust.is_own_recipe(original.id, original.settings, kept.code)
    settings = {key: value for key, value in original.settings.items() if key != "ckpt_path"}
    return trust.is_own(original.folder, settings, original.facts)


def recorded_settings(
    original: Original, flags: Collection[str], *, is_trusted: bool
) -> dict[str, Any]:
    """Give the layer that goes under the user's files and `flags`. It imports nothing."""
    settings = _portable(original.settings, "", set(_REPLACEABLE) & set(flags))
    if original.settings["trainer"].get("logger") is False:
        settings["trainer"]["logger"] = False  # A run that stayed out of MLflow stays out.
    for callback in class_specs(settings["trainer"]):
        if str(callback["class_path"]).startswith("lightning."):
            for key in ("dirpath", "filename"):  # ModelCheckpoint then writes in the new run.
                callback.get("init_args", {}).pop(key, None)
    if is_trusted:
        return inheritance.to_train(settings, {}, is_own=True)[0]

    if code := _what_runs_code(settings):
        raise _refusal(original, f"It would run {printable(', '.join(code))}.")
    try:  # What is left must pass as someone else's checkpoint would.
        layer, _ = inheritance.to_train(settings, {}, is_own=False)
    except UserError as error:
        reason = str(error).splitlines()[0].replace("checkpoint's", "record's")
        raise _refusal(original, reason) from error
    return layer


def _portable(section: Any, prefix: str, replaced: Collection[str]) -> dict[str, Any]:
    """Copy the known keys of a section, without those that belong to one user or machine."""
    if not isinstance(section, dict):
        raise UserError(f"The run's config.yaml is damaged: {prefix[:-1]} is no section.")
    kept = {}
    for name, value in section.items():
        key = f"{prefix}{name}"
        if "." in str(name) or key in replaced:
            continue
        if f"{key}." in SECTIONS:
            kept[name] = _portable(value, f"{key}.", replaced)
        elif key not in FIELDS:
            raise UserError(
                f"The run has the setting {printable(key)}, which this release does not know.\n"
                "Upgrade lilm_lightning."
            )
        elif key in _LOCAL_BUT_NEEDED or not has_role(key, "local"):
            kept[name] = copy.deepcopy(value)
    return kept


def _what_runs_code(settings: dict[str, Any]) -> list[str]:
    evaluate, callbacks = settings.get("evaluate", {}), settings["trainer"].get("callbacks")
    found = [path for path in map(str, class_paths(settings)) if not path.startswith(_OUR_CLASSES)]
    found += sorted(trust.layer_classes(settings["model"].get("config", {})))
    found += class_paths(callbacks) or as_list(callbacks)
    found += [name for name in as_list(evaluate.get("answers")) if name not in OUR_SCORERS]
    # A task's YAML can name a function.
    if folder := evaluate.get("include_path"):
        found.append(f"the tasks in {folder}")
    return list(dict.fromkeys(map(str, found)))


def _refusal(original: Original, reason: str) -> UserError:
    read = "its config.yaml"
    if original.recipe and original.recipe.code:
        folder, code = original.folder, f"{recipe.FOLDER}/start/code"
        read += f" and {folder.artifacts / code if folder else f'{code} among its artifacts'}"
    return UserError(
        f"{original.shown} is not a run of yours, or its record was edited. {reason}\n"
        f"Read {read}. If you trust what you find, add --trust_code."
    )
