"""Skips a test on a release that lacks what the test is about."""

import importlib.util

import pytest
from nova.compute import api

from nova_uniserver.compat import abilities, threads


def _has(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _needs(present, what):
    return pytest.mark.skipif(not present, reason=f"this release lacks {what}")


CLAIMS = _needs(abilities.CLAIMS, "claims in placement, by the scheduler and by moves")
WORKERS = _needs(abilities.CLAIMS, "claims, without which only one scheduler may evict")
CELLS = _needs(abilities.CELLS, "a scheduler for several cells")
TRAITS = _needs(_has("os_traits"), "traits")
RESOURCE_SPECS = _needs(abilities.CLAIMS, "resources in extra specs")
VALIDATORS = _needs(_has("nova.api.validation.extra_specs"), "extra-spec validators")
COLD_MIGRATION = _needs(
    abilities.CLAIMS, "a record of a cold migration before its host"
)
BUSY_EVACUATION = _needs(abilities.CLAIMS, "the evacuation of a server that has a task")
WHOLE_REPORTS = _needs(abilities.CLAIMS, "a report that is saved only once it is whole")
SHARES = _needs(hasattr(api, "instance_has_share"), "shares")
PORT_RESOURCES = _needs(_has("nova.network.neutron"), "ports that ask for resources")
PLACEMENT = _needs(_has("placement"), "the package placement, which the demo needs")
TOOZ = _needs(_has("tooz"), "libraries beside which tooz can be installed")
THREADS = _needs(not threads.green(), "threads, on which the recovery service runs")

#: The option that limits the scheduler's time.
RPC_TIMEOUT = "long_rpc_timeout" if abilities.CLAIMS else "rpc_response_timeout"
NETWORK_API = importlib.import_module(
    "nova.network.neutron"
    if _has("nova.network.neutron")
    else "nova.network.neutronv2.api"
).API
IMAGE_API = importlib.import_module(
    "nova.image.api" if _has("nova.image.api") else "nova.image.glance"
).API
