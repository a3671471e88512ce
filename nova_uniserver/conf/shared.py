"""The options that a service publishes, so that others can compare and use them."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from oslo_config import cfg

from nova_uniserver.conf import (
    auth,
    capacity,
    drain,
    evacuation,
    fencing,
    placement,
    power,
    preemption,
    priority,
)

#: Values as JSON can hold them, by names such as "[uniserver] default_priority".
Values = Mapping[str, Any]

#: Nova's own option, which a host publishes beside ours.
CROSS_AZ_ATTACH = "[cinder] cross_az_attach"

_LONGEST_SHOWN, _DIGEST = 24, "digest "


def _options(module: Any, *only: str) -> dict[str, tuple[str, cfg.Opt]]:
    return {
        f"[{module.GROUP}] {opt.dest}": (module.GROUP, opt)
        for opt in module.OPTS
        if opt.dest in only or not only
    }


PRIORITY = _options(priority)
HOST = PRIORITY
SCHEDULER = (
    PRIORITY
    | _options(auth, "reads_volume_keys")
    | _options(placement, "high_priority_hosts", "low_priority_hosts")
    | _options(placement, "max_unreliable_share", "weight_multiplier")
    | _options(preemption)
    | _options(evacuation, "evacuate_stopped", "rebuild_local_disks")
)
RECOVERY = (
    PRIORITY
    | _options(auth, "reads_volume_keys")
    | _options(evacuation)
    | _options(drain)
    | _options(preemption, "timeout")
    | _options(fencing, "rack_key", "max_fences_per_hour")
    | _options(fencing, "max_silent", "max_silent_share")
    | _options(capacity, "host_failures", "rack_failure")
    | _options(power, "peak_watts", "idle_share", "parked_watts", "voltage_ratio")
)
_ALL = HOST | SCHEDULER | RECOVERY


def values(conf: cfg.ConfigOpts, names: Iterable[str]) -> dict[str, Any]:
    """Return these options' values. The order of a list has no meaning in any."""
    found = {name: conf[_ALL[name][0]][_ALL[name][1].dest] for name in names}
    return {name: _ordered(value) for name, value in found.items()}


def summary(published: Values) -> dict[str, str]:
    """Return each value as a short text: its JSON, or a digest of that."""
    return {name: _short(value) for name, value in published.items()}


def of_host(conf: cfg.ConfigOpts) -> dict[str, str]:
    """Return what a compute host puts into its summary."""
    return summary(values(conf, HOST) | {CROSS_AZ_ATTACH: conf.cinder.cross_az_attach})


def adopt(conf: cfg.ConfigOpts, published: Values, *, keep_own: bool) -> None:
    """Override the configuration with published values.

    With keep_own, only the options that are at their default are overridden. An
    option or a value that this release does not know is left out.
    """
    for name in published.keys() & _ALL.keys():
        group, opt = _ALL[name]
        if keep_own and _ordered(conf[group][opt.dest]) != _ordered(opt.default):
            continue
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            conf.set_override(opt.dest, _escaped(opt.type(published[name])), group)


def _ordered(value: Any) -> Any:
    if isinstance(value, list):
        return sorted(set(value))
    # A default is not converted to its option's type, so 480 and 480.0 both occur.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _short(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    if len(text) <= _LONGEST_SHOWN:
        return text
    return _DIGEST + hashlib.sha256(text.encode()).hexdigest()[:12]


def _escaped(value: Any) -> Any:
    """Return the value in a form in which oslo.config substitutes nothing."""
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    if isinstance(value, dict):
        return {_escaped(key): each for key, each in value.items()}
    return value.replace("$", "$$") if isinstance(value, str) else value
