"""A compute host holds no credential of ours, and no option of the drain."""

import json

from tools.labcloud.plan import login


def test_no_host_has_a_login_of_ours_or_an_admins_password(site):
    for host in site.hosts.values():
        text = (host.home / "nova.conf").read_text() + host.overrides.read_text()
        assert "[uniserver_auth]" not in text
        assert "[uniserver_drain]" not in text
        assert site.plan.environment()["OS_PASSWORD"] not in text
        for user in ("nova", "uniserver"):
            assert login(site.plan, user)["password"] not in text


def test_check_works_on_a_host(site):
    host = site.hosts["host1"]
    files = [f"--config-file={f}" for f in (host.home / "nova.conf", host.overrides)]
    # The lab's injector is worth a warning, for which the status is 1.
    script = 'nova-uniserver check -f json "$@" || true'
    rows = json.loads(host.output(["sh", "-c", script, "sh", *files]))
    results = {row["check"]: row["result"] for row in rows}
    assert results["moved options"] == results["service token"] == "success"
    assert "failure" not in results.values(), rows
