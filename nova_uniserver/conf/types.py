"""Option types that oslo.config lacks, and what turns options into settings."""

import dataclasses
import math
import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

from oslo_config import cfg, types

from nova_uniserver.exception import BadInput

HOUR, DAY = 3600, 86400
_Settings = TypeVar("_Settings")


class Finite(types.Float):
    """A float that is a number: 'nan' would pass every bound."""

    def __call__(self, value: Any) -> float:
        number = super().__call__(value)
        if number is None or not math.isfinite(number):
            raise ValueError("Should be a finite number")
        return number


class Whole(types.Integer):
    """An integer that is given: oslo.config reads an empty value as None."""

    def __call__(self, value: Any) -> int:
        number = super().__call__(value)
        if number is None:
            raise ValueError("Should be a whole number")
        return number


def words(conf: cfg.ConfigOpts, group: str, name: str) -> tuple[str, ...]:
    """Return the command in an option, split as a shell would split it."""
    try:
        return tuple(shlex.split(conf[group][name] or ""))
    except ValueError as error:
        raise BadInput(f"[{group}] {name}: {error}") from None


def number(name: str, default: float, span: tuple[float, float], help: str) -> cfg.Opt:
    """Return an option for a real number from the span's first to its last."""
    low, high = span
    return cfg.Opt(name, type=Finite(min=low, max=high), default=default, help=help)


def whole(name: str, default: int, span: tuple[int, int], help: str) -> cfg.Opt:
    """Return an option for a whole number from the span's first to its last."""
    low, high = span
    return cfg.Opt(name, type=Whole(min=low, max=high), default=default, help=help)


def from_group(
    kind: type[_Settings], group: Mapping[str, Any], **given: Any
) -> _Settings:
    """Build a data class. A field that is not given takes the option of its name."""
    names = (each.name for each in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: group[name] for name in names if name not in given}, **given)
