"""What `check` tells an operator of Ceph."""

import pytest


def finding(host):
    """Return the row of the Ceph users, whatever the command's exit status."""
    files = [f"--config-file={f}" for f in (host.home / "nova.conf", host.overrides)]
    script = 'nova-uniserver check "$@" | grep "ceph users"'
    return host.output(["sh", "-c", script, "sh", *files])


@pytest.mark.core
def test_check_names_a_ceph_user_that_may_not_blocklist(site, servers):
    assert "may blocklist a dead host: client.cinder" in finding(site.source)
    with site.ceph.restricted(monitor="allow r"):
        row = finding(site.source)
    assert "failure" in row
    assert "client.cinder may not blocklist" in row
