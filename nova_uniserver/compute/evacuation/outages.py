"""Tells an outage of Neutron, Cinder or Ceph from a fault of one server or host."""

import errno
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus

from keystoneauth1 import exceptions as keystone
from nova import exception

_NO_CONNECTION = (
    keystone.ConnectionError,
    keystone.DiscoveryFailure,
    exception.CinderConnectionFailed,
)
_HTTP_CLIENTS = ("cinderclient", "keystoneauth1", "neutronclient", "openstack")
_CEPH_CLIENTS = ("rados", "rbd")
_CEPH_DOWN = (errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)


def explains(error: BaseException, probes: Iterable[Callable[[], object]]) -> bool:
    """Return whether an outage is the error's cause, or is going on now.

    QEMU's errors and a missing event of Neutron's do not name their cause. So each
    probe then makes one call to a service that the server needs.
    """
    if _is_outage(error):
        return True
    for probe in probes:
        try:
            probe()
        except Exception as failure:
            if _is_outage(failure):
                return True
    return False


def _is_outage(error: BaseException) -> bool:
    for each in _with_causes(error):
        client = type(each).__module__.partition(".")[0]
        if isinstance(each, _NO_CONNECTION):
            return True
        if client in _CEPH_CLIENTS and getattr(each, "errno", None) in _CEPH_DOWN:
            return True
        # The API answers so if its backend is down, and a proxy if the API is.
        if (
            client in _HTTP_CLIENTS
            and _status(each) >= HTTPStatus.INTERNAL_SERVER_ERROR
        ):
            return True
    return False


def _status(error: BaseException) -> int:
    names = ("status_code", "http_status", "code")
    found = (getattr(error, name, None) for name in names)
    return next((each for each in found if isinstance(each, int)), 0)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that led to it. Nova wraps Cinder's in its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
