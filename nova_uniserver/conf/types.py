"""Option types that oslo.config lacks."""

import math
import shlex
from typing import Any

from oslo_config import cfg, types

from nova_uniserver.exception import BadInput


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


def number(name: str, default: float, low: float, high: float, help: str) -> cfg.Opt:
    """Return an option for a real number from low to high."""
    return cfg.Opt(name, type=Finite(min=low, max=high), default=default, help=help)


def whole(name: str, default: int, low: int, high: int, help: str) -> cfg.Opt:
    """Return an option for a whole number from low to high."""
    return cfg.Opt(name, type=Whole(min=low, max=high), default=default, help=help)
