"""Turns each stored record, which is a data class, into JSON and back.

A reader ignores the fields that it does not know, and gives a missing field its
default. Two releases can therefore run side by side, as long as each new field has a
default and no field changes its meaning.
"""

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

#: The last second of the year 9999. A stored number lies between 0 and this, unless its
#: type is annotated with a larger limit.
LARGEST = 253402300799

Stored = TypeVar("Stored")


class Unreadable(ValueError):
    """A stored record cannot be used. The message names the field."""


def encode(record: Any, **header: Any) -> str:
    """Return the record as JSON. The header, such as its format, comes first."""
    return json.dumps(header | dataclasses.asdict(record), separators=(",", ":"))


def parse(text: str | bytes) -> Any:
    """Return the value of a JSON text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not JSON: {error}") from None


def decode(kind: type[Stored], fields: Any) -> Stored:
    """Return the record with these fields, or raise Unreadable."""
    record: Stored = _value(kind, fields, "it")
    return record


def salvage(fallback: Stored, fields: Any) -> Stored:
    """Return the fallback, with each of these fields that can be read in its place."""
    kind: Any = type(fallback)
    found = {}
    for name, hint in _hints(kind).items():
        try:
            found[name] = _value(hint, fields[name], name)
        except (Unreadable, LookupError, TypeError):
            found[name] = getattr(fallback, name)
    return type(fallback)(**found)


@functools.cache
def _hints(kind: Any) -> Mapping[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _value(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin is Annotated:
        return _number(value, name, *arguments)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _value(arguments[0], value, name)
    if origin is Mapping:
        keys, values = arguments
        items = _typed(value, name, dict).items()
        return {_value(keys, k, name): _value(values, v, name) for k, v in items}
    if origin is tuple:
        return tuple(_value(arguments[0], v, name) for v in _typed(value, name, list))
    if dataclasses.is_dataclass(hint):
        return _record(hint, _typed(value, name, dict))
    if issubclass(hint, tuple):
        return _named_tuple(hint, _typed(value, name, list), name)
    if issubclass(hint, enum.Enum):
        if value not in [each.value for each in hint]:
            raise Unreadable(f"{name} has an unknown value")
        return hint(value)
    if hint in (int, float):
        return _number(value, name, hint, LARGEST)
    return _typed(value, name, hint)


def _number(value: Any, name: str, kind: type, largest: float) -> Any:
    if not 0 <= _typed(value, name, int, kind) <= largest:
        raise Unreadable(f"{name} is out of range")
    return value


def _typed(value: Any, name: str, *allowed: type) -> Any:
    if type(value) not in allowed:
        raise Unreadable(f"{name} is no {allowed[-1].__name__}")
    return value


def _record(kind: Any, fields: Mapping[str, Any]) -> Any:
    found = {}
    for each in dataclasses.fields(kind):
        name = each.name
        if name in fields:
            found[name] = _value(_hints(kind)[name], fields[name], name)
        elif each.default is each.default_factory is dataclasses.MISSING:
            raise Unreadable(f"{name} is missing")
    return kind(**found)


def _named_tuple(kind: Any, values: list[Any], name: str) -> Any:
    if len(values) < len(kind._fields) - len(kind._field_defaults):
        raise Unreadable(f"{name} has too few values")
    pairs = zip(_hints(kind).values(), values, strict=False)
    return kind(*(_value(hint, value, name) for hint, value in pairs))
