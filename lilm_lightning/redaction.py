"""Replacing secrets by stars, where a record is written and where a message is printed.

There are two rules. A URL loses its login, its query values, its fragment and the tokens in its
path. An argument of a class loses its value if its name is that of a credential. Training itself
uses the settings as they were given.
"""

import re
from itertools import pairwise
from typing import Any

STARS = "***"

# A URL ends at a space, or where the next one of a list or of an fsspec chain starts.
_URL = re.compile(r"(?<![\w+.-])([\w+.-]+)://((?:(?!(?:,['\"]?|::)[\w+]+://)\S)*)")
# HTTP libraries quote a request without its host.
_REQUEST = re.compile(r"(?<![^\s'\"])(/[^\s?]*)(\?[\w.-]+=\S*)")
_PASSWORD_WITH_SPACES = re.compile(r"\A([\w+.-]+://)[^\s:/@\[]+:(?!\d+\b)[^@/\n]*@")
_LOGIN_WITHOUT_SCHEME = re.compile(
    r"\A(?!mailto:)[\w.-]+:(?!//)[^\s/]+@(?=[\w.-]+(?::\d+)?(?:/\S*)?\Z)"
)
_HOST_THEN_PATH = re.compile(
    r"(?:[^:/@?#]*|(?:localhost|[\w-]+\.[\w.-]+|\[[\w:.%]+\]):\d+)(?:/|\?[\w.-]+=)"
)
_CLOSING_PUNCTUATION = ".,:;)]}>'\"`\\"
_AZURE_CONTAINER = re.compile(r"(?:abfs|wasb)s?://[a-z0-9-]+@")
_SAFE_PARAMETER = re.compile(
    r"(?:alt|charset|dl|download|export|format|mode|raw|ref|revision|split|sslmode|timeout|version)"
    r"=[\w.-]{0,40}"
)
_SAFE_FRAGMENT = re.compile(
    r"(?:/experiments/\d+)?"
    r"(?:/runs(?:/[0-9a-f]{32}|\?viewStateShareKey=lilm-[\w-]+&workflowType=machine_learning)?)?"
)

# In the path of a web address, as share links and webhooks have them.
_PATH_WORD = re.compile(r"[\w-]{15,}", re.ASCII)
_UUID_OR_HEX = re.compile(
    r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[a-f])[0-9a-f]{20,}"
)
_PUBLIC_ID = re.compile(r".*/(?:[0-9a-f]{40}|(?:runs|subscriptions)/[0-9a-f-]{32,36})")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_FAILED_REQUEST = re.compile(r"(?<=\burl: )/[^\s?]*")

_HAS_STARS = r"^\*{3}(?:$|@)|[=?&;#]\*{3}|[/:]\*{3}@|(?i:https?)://\S*\*{3}"

_CREDENTIAL_NAME = re.compile(
    r"(?:^|_)(?:secrets?|credentials?|creds|webhooks?)(?:_|$)|passw(?:or)?d|passphrase"
    r"|(?:^|_)(?:pwd|jwt|dsn|auth|authorization|bearer|headers|cookies?)$"
    r"|(?:api|access|account|auth|private|license|subscription)_?keys?(?:_id)?$"
    r"|conn(?:ection)?_?str(?:ing)?$|shared_access_signature$|^token$"
    r"|(?:^|_)(?:auth|authorization)_(?:header|value|string)$"
    r"|(?:^|_)(?:api|access|auth|bot|hf|hub|github|refresh)_token(?:$|_(?!ids?$|path$|file$|env))"
)
# A logger's `slack_token` is a credential, but an objective's `think_token` decides the result.
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:pass|pat|sas)$|token$")
_TOKEN_OF_TEXT = re.compile(
    r"(?:^|_)(?:per|[be]os|eo[dt]|pad|unk|sep|cls|mask|text|start|end|stop|first|next|last)_token$"
)
# Only here does a name say what its value is. Elsewhere it may be a source's or a variant's.
_ARGUMENT_SECTIONS = ("init_args", "dict_kwargs")
# A user may leave out `init_args` below these.
_MODEL_CLASSES = (
    *(("model", name) for name in ("optimizer", "schedule", "objective")),
    *(("config", name) for name in ("layer_types", "feed_forward")),
)
# These tags end in the name of a class, a source, a stage or a variant.
_OWN_TAGS = ("code", "data", "stage", "study")
_FREE_TEXT = {"sample_prompts", "separator", "chat_template"}

_QUOTED = r"""(?:'[^'\n]*'|"(?:[^"\\\n]|\\.)*")"""
_FLAG_NAME = r"--(?P<name>[\w.-]+)\+?"
_IN_ANY_TEXT = (
    rf"(?<='){_FLAG_NAME}=(?=(?P<value>(?:'\"'\"'|[^'\n])+))",
    rf"(?<![\w'-]){_FLAG_NAME}(?:=| +(?!--))(?=(?P<value>(?:{_QUOTED}|[^\s'\"])+))",
    # Arguments in a repr, and the parts of a connection string.
    rf"(?<![^\s;,(])(?P<name>\w[\w.]*)=(?=(?P<value>{_QUOTED}|\{{[^}}]*\}}|[^\s;,)'\"]+))",
)
# A parser's message quotes the YAML or the dict that it refused.
_IN_MESSAGES = (
    r"(?:^|[{,'\"])[ \t]*(?P<name>\w[\w.-]*)(?:['\"]: *|: +)"
    rf"(?=(?P<value>{_QUOTED}|\{{[^}}]*\}}|[^\n,}}]+))",
)


def redact(value: Any) -> Any:
    """Copy a text, or a nest of lists and dicts, with stars for whatever may be a secret."""
    if isinstance(value, str):
        return _redact_text(value, _IN_ANY_TEXT + _IN_MESSAGES)
    return _redact_nest(value, ())


def is_redacted(value: Any) -> bool:
    """Whether `redact` has taken something out of this text or nest."""
    if isinstance(value, dict):
        return any(is_redacted(item) for key, item in value.items() if key not in _FREE_TEXT)
    if isinstance(value, list | tuple):
        return any(map(is_redacted, value))
    # Released versions kept the user, as in `ann:***@`.
    return isinstance(value, str) and bool(re.search(_HAS_STARS, value))


def without_redacted(settings: Any) -> Any:
    """Drop the starred arguments of classes from stored settings, so that defaults apply."""
    if isinstance(settings, list):
        return [without_redacted(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    kept = {key: without_redacted(value) for key, value in settings.items()}
    for section in _ARGUMENT_SECTIONS:
        if isinstance(arguments := kept.get(section), dict):
            kept[section] = {k: v for k, v in arguments.items() if not is_redacted({k: v})}
    return kept


def _redact_nest(value: Any, path: tuple[str, ...]) -> Any:
    if _FREE_TEXT.intersection(path[-1:]):
        return value
    if _is_secret_setting(path, value):
        return STARS
    if isinstance(value, dict):
        return {
            _redact_nest(key, ()): _redact_nest(item, (*path, *str(key).split(".")))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [
            STARS if _is_secret_argument(before, item) else _redact_nest(item, path)
            for before, item in pairwise([None, *value])
        ]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    if any(section in path for section in _ARGUMENT_SECTIONS):
        value = _LOGIN_WITHOUT_SCHEME.sub(f"{STARS}@", value)
    return _redact_text(value, _IN_ANY_TEXT)


def _is_secret_setting(path: tuple[str, ...], value: Any) -> bool:
    if not value or isinstance(value, bool | float):
        return False
    starts = [i + 1 for i, key in enumerate(path) if key in (*_ARGUMENT_SECTIONS, "trainer")]
    starts = starts or [i + 2 for i, keys in enumerate(pairwise(path)) if keys in _MODEL_CLASSES]
    if starts:
        decides_result = "model" in path[: starts[0]] and "trainer" not in path
        is_secret = _is_credential if decides_result else _may_be_credential
        return any(is_secret(name, value) for name in path[starts[0] :])
    is_tag = len(path) > 1 and path[0] == "tags" and path[1] not in _OWN_TAGS
    return (len(path) == 1 or is_tag) and _may_be_credential(path[-1], value)


def _is_secret_argument(flag: Any, value: Any) -> bool:
    """Whether two words of a command line are a flag and its secret value."""
    named = isinstance(flag, str) and isinstance(value, str) and re.fullmatch(_FLAG_NAME, flag)
    return bool(named and value[:2] != "--" and _is_secret_assignment(named["name"], value))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _is_credential(name: str, value: Any) -> bool:
    name = _snake_case(name)
    if str(value).isdigit() and not re.search("passw|pwd|secret|api_?key", name):
        return False
    return bool(_CREDENTIAL_NAME.search(name))


def _may_be_credential(name: str, value: Any) -> bool:
    if _is_credential(name, value):
        return True
    if str(value).isdigit():
        return False  # A count, such as max_token or n_pass.
    name = _snake_case(name)
    if _AMBIGUOUS_NAME.search(name):
        return not _TOKEN_OF_TEXT.search(name)
    # Any other key is a secret, unless it reads like that of a dict or a metric.
    is_key = name.rpartition("_")[2] == "key" and name != "experiment_key"
    return is_key and isinstance(value, str) and not re.fullmatch(r"['\"]?[a-z_/.]+['\"]?", value)


def _redact_text(text: str, assignments: tuple[str, ...]) -> str:
    text = _PASSWORD_WITH_SPACES.sub(rf"\1{STARS}@", text)
    text = _URL.sub(_redact_url, text)
    text = _REQUEST.sub(lambda match: _redact_parameters(match[0], is_web=True), text)
    text = _FAILED_REQUEST.sub(lambda match: _redact_path(match[0]), text)
    for pattern in assignments:
        secrets: list[tuple[int, int]] = []
        for match in re.finditer(pattern, text, re.MULTILINE):
            is_inside_last = secrets and match.start("value") < secrets[-1][1]
            if not is_inside_last and _is_secret_assignment(match["name"], match["value"]):
                secrets.append(match.span("value"))
        for start, end in reversed(secrets):
            quote = text[start] if text[start] in "'\"" else ""
            text = f"{text[:start]}{quote}{STARS}{quote}{text[end:]}"
    return text


def _is_secret_assignment(name: str, value: str) -> bool:
    is_empty = value.lower() in ("none", "null", "true", "false", "''", '""')
    return not is_empty and _is_secret_setting(tuple(name.split(".")), value)


def _redact_url(url: re.Match[str]) -> str:
    scheme, rest = url.groups()
    has_user = not (_HOST_THEN_PATH.match(rest) or _AZURE_CONTAINER.match(url[0]))
    if has_user and "@" in rest:
        # People paste passwords that hold an unescaped @, /, ? or #, so it ends at the first @
        # that a host follows, or else at the last.
        address = re.search(r"@([\w.:\[\]-]+(?:/[^@]*|/[^@]*\?.*|\?[\w.-]+=.*)?)$", rest)
        rest = f"{STARS}@{address[1] if address else rest.rpartition('@')[2]}"
    # In a bucket, a path gives no access by itself.
    if is_web := scheme.lower().startswith("http"):
        rest = re.sub(r"^([^/?#]*)([^?#]*)", lambda parts: parts[1] + _redact_path(parts[2]), rest)
    return f"{scheme}://{_redact_parameters(rest, is_web=is_web)}"


def _redact_path(path: str) -> str:
    def hide(word: re.Match[str]) -> str:
        is_public = _PUBLIC_ID.fullmatch(path, 0, word.end())  # A commit says which data it was.
        return STARS if _looks_random(word[0]) and not is_public else word[0]

    return _PATH_WORD.sub(hide, path)


def _looks_random(word: str) -> bool:
    """Whether a word reads like a token, which keeps changing between letters and digits."""

    def is_choppy(text: str, most: float) -> bool:
        syllables = _SYLLABLE.findall(text)
        return sum(map(len, syllables)) < most * len(syllables)

    # A short hash ends the name of many a public shard.
    for part in re.split("[_-]", re.sub(r"[_-][0-9a-f]{16}$", "", word)):
        numbers = len(re.findall(r"\d+", part))
        if len(part) >= 15 and (is_choppy(part, 3.6) or (len(part) >= 20 and numbers > 2)):
            return True
    has_case = len(re.findall("[a-z][_-]?[A-Z]", word)) > 2
    return bool(_UUID_OR_HEX.search(word)) or (has_case and is_choppy(word, 2.6))


def _redact_parameters(text: str, *, is_web: bool) -> str:
    address = text.rstrip(_CLOSING_PUNCTUATION)
    start = re.search(r"[?#]|[;&](?=[\w.-]+=)", address)
    # In a bucket, ? is a wildcard and # is a letter like any other.
    if not start or not (is_web or re.search(r"[?#;&][^/]*=", address)):
        return text
    query, hash_sign, fragment = address[start.start() :].partition("#")
    query = re.sub(r"(?:(?<=^[?;])|(?<=&))[^&]+", _redact_parameter, query)
    fragment = fragment if _SAFE_FRAGMENT.fullmatch(fragment) else STARS
    return address[: start.start()] + query + hash_sign + fragment + text[len(address) :]


def _redact_parameter(parameter: re.Match[str]) -> str:
    if _SAFE_PARAMETER.fullmatch(parameter[0]):
        return parameter[0]
    # A bare token may end in base64's padding, which does not make it a name.
    name = re.match(r"[\w.\[\]-]{1,40}=(?=[^=])", parameter[0])
    return (name[0] if name else "") + STARS
