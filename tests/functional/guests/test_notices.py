"""An owner is told of a restart after a crash, and of a reset after a hang."""

from nova_uniserver.compute.guests import owners
from tests.functional.guests.test_hangs import WATCH
from tests.functional.notices import OPT_IN, Owner


def test_a_restart_and_a_reset_are_told_until_they_are_old(host, monkeypatch):
    host.site.start_drains()
    owner = Owner(host.site)
    hung, crashed = (owner.boot(2, metadata=OPT_IN | more) for more in (WATCH, {}))
    monkeypatch.setattr("nova_uniserver.policy.notices.KEPT", 10)
    host.machine.kill_qemu(crashed)
    assert owner.await_notice(crashed, "restarted")["why"] == "crash"
    # By then the other server has long been unchanged.
    owner.await_no_notice(crashed)
    host.machine.hung.add(hung)
    assert owner.await_notice(hung, "restarted")["why"] == "hang_output"

    describe = owners.describer(host.machine.manager.settings)
    assert describe(hung) == ("owner", 2, "a")
    host.site.delete(crashed)
    assert describe(crashed)[:2] == ("owner", 2)
