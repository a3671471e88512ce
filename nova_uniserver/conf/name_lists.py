"""Option types for lists of flavors and projects, as people type them.

oslo.config splits a list at commas and keeps all else, so that a comment or a quote
would become part of a name, and the name would match nothing.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from oslo_config import types

from nova_uniserver.policy import priority

_Item = TypeVar("_Item")
# Only the newest oslo.config lets a subclass name the type of its values.
_Dict: Any = types.Dict

_QUOTED = r""""[^"\n]*"|(?<!\w)'[^'\n]*'"""
_COMMENT = re.compile(rf"({_QUOTED})|(?<![^\s,])#(?:[^\S\n].*|#.*)?$|^[#;].*", re.M)
_ANY_COMMENT = re.compile(rf"({_QUOTED})|#.*|^;.*", re.M)
_ITEM = re.compile(rf"(?:{_QUOTED}|[^,\n])+")
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")
_PROJECT = re.compile(r"\w[\w.@-]*")
_PAIR = re.compile(rf"\s*({_QUOTED}|.+?)\s*:\s*(\d+|\"\d+\"|'\d+')(?:\s+|$)")
# A name may contain colons, as in SCS-2V:4:10, but this is a pair and another name.
_RUN_TOGETHER = re.compile(r"[^\"'].*:.*[^\w:.-]")
# Within a name such as "m1 (ssd)" or "bob's", these marks are no punctuation of ours.
_PART_OF_A_NAME = re.compile(r"(?<=.)(\([\w .-]*\)|\[[\w .-]*\])|(?<=\w)'(?=\w)")
_PUNCTUATION = re.compile(r"""^[-*] |[][(){}"'`\u2018-\u201f#;=|\\]""")
_ADVICE = {
    ";": "separate names with commas, and begin a comment with '# '",
    "#": "put a space before and after the # of a comment",
}


class ProjectIds(types.List):
    """Projects' IDs, with commas, spaces or line breaks between them."""

    def __call__(self, value: Any) -> list[str]:
        ids = _read(value, _projects) if isinstance(value, str) else value
        return [priority.project_id(each) for each in ids]


class FlavorNames(types.List):
    """Flavors' names, with commas or line breaks between them."""

    def __call__(self, value: Any) -> list[str]:
        return _read(value, _flavors) if isinstance(value, str) else list(value)


class FlavorNumbers(_Dict):  # type: ignore[misc]
    """Pairs of a flavor's name and a number, such as db.large:3."""

    def __call__(self, value: Any) -> dict[str, int]:
        pairs = value.items() if isinstance(value, Mapping) else _read(value, _pairs)
        found: dict[str, int] = {}
        for name, text in pairs:
            try:
                number = self.value_type(text)
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}") from None
            if found.setdefault(name, number) != number:
                raise ValueError(f"{name!r} has both {found[name]} and {number}")
        return found


def ambiguous_flavor(text: str) -> str | None:
    """Return an entry that may be one flavor or several, in a list without commas."""
    if "," in _COMMENT.sub("", text):
        return None
    unquoted = (each for each in _items(text) if not re.search("[\"']( |$)", each))
    return next((each for each in unquoted if len(each.split()) > 1), None)


def _read(text: str, parse: Callable[[str], list[_Item]]) -> list[_Item]:
    """Parse the text, if need be with the quotes that oslo.config has removed.

    It removes them from a first line that begins and ends with the same quote, and so
    turns "a", "b" into a", "b.
    """
    try:
        return parse(text)
    except ValueError as error:
        first, end, rest = text.partition("\n")
        for quote in filter(first.__contains__, "\"'"):
            try:
                return parse(f"{quote}{first}{quote}{end}{rest}")
            except ValueError:
                continue
        raise error from None


def _items(text: str, comment: re.Pattern[str] = _COMMENT) -> list[str]:
    """Return what stands between commas and line breaks, without comments."""
    text = comment.sub(lambda found: found[1] or "", text).strip()
    if text[:1] + text[-1:] in ("[]", "{}", "()"):
        text = text[1:-1]
    return [each.strip() for each in _ITEM.findall(text) if each.strip()]


def _projects(text: str) -> list[str]:
    words = [
        word for item in _items(text, _ANY_COMMENT) for word in _WORD.findall(item)
    ]
    ids = [_name(word) for word in words]
    for each in ids:
        if not _PROJECT.fullmatch(each):
            raise ValueError(f"{each!r} is no project ID; separate IDs with commas")
    return ids


def _flavors(text: str) -> list[str]:
    names: list[str] = []
    for item in _items(text):
        words = _WORD.findall(item)
        if all(re.fullmatch(_QUOTED, word) for word in words):
            names += map(_name, words)
        else:
            names.append(_name(item))
    return names


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = []
    for item in _items(text):
        position = 0
        while position < len(item):
            found = _PAIR.match(item, position)
            if not found or _RUN_TOGETHER.match(found[1]):
                raise ValueError(
                    f"{item[position:]!r} is no NAME:PRIORITY such as db.large:3; "
                    "separate these with commas, and begin a comment with '# '"
                )
            pairs.append((_name(found[1]), found[2].strip("\"'")))
            position = found.end()
    return pairs


def _name(text: str) -> str:
    """Return the name without its quotes. Only a quoted one may hold punctuation."""
    if re.fullmatch(_QUOTED, text):
        text = text[1:-1].strip()
    elif found := _PUNCTUATION.search(_PART_OF_A_NAME.sub("", text)):
        advice = _ADVICE.get(found[0], "remove it")
        raise ValueError(
            f"{text!r} contains {found[0].strip()!r}; {advice}; if it is part of the "
            "name, put the name in straight quotes and a comma after it"
        )
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or contains an invisible character")
    return text
