import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.databases import Databases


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
