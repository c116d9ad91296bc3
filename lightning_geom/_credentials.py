"""Keeping passwords, tokens and keys out of files, messages and loggers."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

# "Token" and "key" count only at the end of a name, since `token_pooling` and `key_size` are ordinary settings.
_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|webhook|authorization|connection_?str"
    r"|(^|_)(auth|pass|pwd|pat|sas|dsn|jwt|bearer|sig|signature)$|(token|key)s?(_?(id|str|value|\d+))?$"
)
_PASSWORD = re.compile(r"secret$|passw|(^|_)(pass|pwd)$")  # These may be numbers.
_USER_OF_URL = re.compile(r"(?<=://)[^/\s]*(?=@)")
_QUERY_OF_URL = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
# As in `token=abc`, `"token": "abc"` and `--token abc`. A colon after a bare word is prose.
_NAME_BEFORE_VALUE = re.compile(r"""--([\w-]+)["']?[=\s,]+["']?|([\w-]+)(?:["']?\s*=\s*["']?|["']\s*:\s*["']?)""")
_VALUE = re.compile(r"""(?<=")[^"]+|(?<=')[^']+|[^\s,;&'")\]}]+""")
_ISSUED = re.compile(
    r"(?<=Bearer )\S{8,}|\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_WORD_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
# Random letters and digits change their case or kind about every second character, and names far less often.
_SHORTEST_PARTS_OF_NAMES = 3.2
_SHORTEST_VARIABLE = 8


def _snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()


def _is_credential(name: object) -> bool:
    return _NAME.search(_snake_case(name)) is not None


def _hide_if_random(word: re.Match[str]) -> str:
    parts = _WORD_PART.findall(word[0])
    is_hexadecimal = len(parts) > 2 and re.fullmatch(r"[0-9a-f]+", word[0]) is not None
    return HIDDEN if is_hexadecimal or len(word[0]) / len(parts) < _SHORTEST_PARTS_OF_NAMES else word[0]


def _hide_assigned(text: str) -> str:
    for name in reversed(list(_NAME_BEFORE_VALUE.finditer(text))):
        value = _VALUE.match(text, name.end())
        if value is not None and _is_credential(name[1] or name[2]) and not value[0].isdigit():
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    return text


def public_url(text: str) -> str:
    """Return `text` without the user, the password and the query of any URL in it.

    Examples:
        >>> public_url("sftp://me:pass@host/runs?signature=abc")
        'sftp://***@host/runs?***'
    """
    return _QUERY_OF_URL.sub(rf"\1{HIDDEN}", _USER_OF_URL.sub(HIDDEN, text))


def public_text(text: str) -> str:
    """Return someone else's text without what its name, its form or the environment shows to be a credential.

    Examples:
        >>> public_text("401 for api_key=abc of T5ForConditionalGeneration")
        '401 for api_key=*** of T5ForConditionalGeneration'
    """
    for name, value in os.environ.items():
        # `PWD` is the working directory, and other variables name the file that holds a credential.
        if len(value) >= _SHORTEST_VARIABLE and value in text and _is_credential(name) and not value.startswith("/"):
            text = text.replace(value, HIDDEN)
    text = _ISSUED.sub(HIDDEN, _hide_assigned(public_url(text)))
    return _LONG_WORD.sub(_hide_if_random, text)


def public_settings(value: Any, path: tuple[object, ...] = ()) -> Any:
    """Return a copy of nested settings with their credentials hidden. `path` has the keys that lead to `value`.

    Examples:
        >>> public_settings({"hub": {"token": "abc", "repo": "me/model"}, "max_tokens": 8})
        {'hub': {'token': '***', 'repo': 'me/model'}, 'max_tokens': 8}
    """
    if isinstance(value, Mapping):
        return {key: public_settings(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # An item is named by the one before it in a command line, and in a pair such as `("token", "abc")`.
        names = [item if isinstance(item, str) and (item[:1] == "-" or len(value) == 2) else "" for item in value]
        return [public_settings(item, (*path, name)) for name, item in zip(["", *names], value, strict=False)]
    if isinstance(value, str):
        return HIDDEN if value and any(map(_is_credential, path)) else public_text(value)
    is_password = any(_PASSWORD.search(_snake_case(name)) for name in path[-1:])
    return HIDDEN if is_password and not isinstance(value, bool | None) else value
