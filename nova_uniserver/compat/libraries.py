"""What differs in the libraries that come with a release."""

from typing import Any

from keystoneauth1 import discover


def interfaces(wanted: str) -> Any:
    """With the public one to fall back on, if keystoneauth can take several."""
    return [wanted, "public"] if hasattr(discover, "EndpointData") else wanted


def rpc_timeout(options: Any) -> float:
    """The seconds for which a conductor waits for the scheduler."""
    name = (
        "long_rpc_timeout" if "long_rpc_timeout" in options else "rpc_response_timeout"
    )
    return float(options[name])
