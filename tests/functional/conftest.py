import contextlib

import pytest

import nova_uniserver.demo  # noqa: F401 (before anything else imports Nova)
from tests.functional.site import Site


@pytest.fixture
def open_site():
    """Starts an embedded cloud with hosts named a, b, c and so on."""
    with contextlib.ExitStack() as stack:

        def start(hosts=3, options=None, vcpus=8, cells=1):
            site = stack.enter_context(Site(options, cells))
            for name in "abcdefgh"[:hosts]:
                site.add(name, vcpus=vcpus)
            return site

        yield start


@pytest.fixture
def site(open_site):
    return open_site()
