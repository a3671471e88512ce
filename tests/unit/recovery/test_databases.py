import contextlib
import sqlite3

import pytest

from nova_uniserver.exception import BadInput, Unreachable
from nova_uniserver.recovery.detection.databases import Databases
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@pytest.mark.parametrize(
    "url",
    [
        "nova:hunter2@db",
        "mysqll://nova:hunter2@db/nova",
        "mysql+pymysql://nova:x@hunter2@db/nova",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(BadInput, match="heartbeat_database: URL 1 ") as caught:
        Databases([url], None)
    assert "hunter2" not in str(caught.value)


def test_a_lost_cell_hides_only_its_own_hosts(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "cell1")) as cell:
        cell.executescript(
            "CREATE TABLE services (uuid, host, binary, topic, disabled,"
            " disabled_reason, forced_down, updated_at, deleted);"
            "INSERT INTO services VALUES ('u', 'a', 'nova-compute', 'compute', 1,"
            " 'AUTO: Connection to libvirt lost', 0, '2027-01-15 08:00:00', 0);"
        )
    urls = [f"sqlite:///{tmp_path}/{name}" for name in ("lost/cell2", "cell1")]
    databases, told = Databases(urls, None), []
    with events.listening(told.append):
        (service,) = databases.services()
        assert databases.services() == [service]
    assert (service.host, service.disabled_by_operator) == ("a", False)
    assert [each.kind for each in told] == [Kind.FAULT]
    with pytest.raises(Unreachable):
        Databases(urls[:1], None).services()
