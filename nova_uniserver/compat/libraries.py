"""What differs in the libraries that come with a release."""

from typing import Any

from keystoneauth1 import discover, exceptions


def interfaces(session: Any, service: str, region: str | None, wanted: str) -> Any:
    """Return the wanted interface, else the public one. Old keystoneauth takes one."""
    if hasattr(discover, "EndpointData"):
        return [wanted, "public"]
    try:
        session.get_endpoint(service_type=service, region_name=region, interface=wanted)
    except exceptions.EndpointNotFound:
        return "public"
    return wanted


def rpc_timeout(options: Any) -> float:
    """Return the seconds for which a conductor waits for the scheduler."""
    name = (
        "long_rpc_timeout" if "long_rpc_timeout" in options else "rpc_response_timeout"
    )
    return float(options[name])
