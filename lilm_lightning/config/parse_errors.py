"""jsonargparse's complaints, cut down to the cause and the fix."""

import re
from collections.abc import Iterable

from lilm_lightning.config.yaml_file import suggestion
from lilm_lightning.errors import UserError


def explain(message: str, known_keys: Iterable[str]) -> UserError:
    """Turn a complaint about the settings into an error that names the key."""
    where = re.search(r'Parser key "([^"]+)"', message)
    if key := _unknown_key(message):
        key = f"{where[1]}.{key}" if where else key
        hint = suggestion(key, known_keys) or "`lightning fit --help` lists the settings."
        return UserError(f"There is no setting {key}.\n{hint}")
    if not where:
        return UserError("\n".join(message.splitlines()[:4]))
    key, detail = where[1], message.partition(":")[2]
    # Under an optimizer, it goes on to name the argument.
    if argument := re.search(r'callable class: Parser key "([^"]+)":', detail):
        key = f"{key}.{argument[1]}"
        detail = detail[argument.end() :].partition("- Expected a <class 'NoneType'>")[0]
    return UserError(f"{key} has a value that does not fit.\n{reasons(detail)}")


def explain_flag(message: str, command: str) -> UserError:
    """Turn a complaint about one of a command's own flags into an error that names the flag."""
    if where := re.search(r'Parser key "([^"]+)"', message):
        detail = reasons(message.partition(":")[2])
        return UserError(f"--{where[1]} has a value that does not fit.\n{detail}")
    return UserError(f"{message.rstrip('.')}.\n`lightning {command} --help` lists the flags.")


def reasons(message: str) -> str:
    """Pick the few lines that tell. A union type complains once for each of its members."""
    lines = re.findall(r"^\s*- (.+)", message, re.MULTILINE) or message.strip().splitlines()
    telling = dict.fromkeys(line.strip()[:300] for line in lines if "NoneType" not in line)
    return re.sub(r"<class '(\w+)'>", r"\1", "\n".join(list(telling)[:3]))


def _unknown_key(message: str) -> str | None:
    if found := re.search(r"Group '([^']+)' does not accept option '([^']+)'", message):
        return f"{found[1]}.{found[2]}"
    pattern = r"Option '([^']+)' is not accepted|unrecognized arguments: --([^\s=]+)"
    found = re.search(pattern, message)
    return (found[1] or found[2]) if found else None
