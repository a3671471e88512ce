"""Settings that cannot be safe refuse the start."""

import pytest

from nova_uniserver import conf
from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.leadership import Leadership


def settings(tmp_path, text):
    (tmp_path / "nova.conf").write_text(text)
    return conf.fencing.settings(conf.load([str(tmp_path / "nova.conf")]))


def test_the_default_silence_fits_novas_heartbeat(tmp_path):
    assert settings(tmp_path, "").guards.silence == 30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[uniserver_fencing]\nsilence = 23\n", "at least 24, with a report_interval"),
        ("[DEFAULT]\nreport_interval = 30\n", "at least 64"),
        ("[DEFAULT]\nreport_interval = 0\n", "no heartbeat"),
        ("[uniserver_fencing]\nprobe_command = true\n", "does not name {host}"),
        ("[uniserver_fencing]\nprobe_command = ssh '{host}\n", "closing quotation"),
    ],
)
def test_it_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInput) as caught:
        settings(tmp_path, text)
    assert cause in str(caught.value)


@pytest.mark.parametrize("url", ["mysql://u:hunter2@db/x", "redis://:hunter2@[x"])
def test_a_backend_that_cannot_prove_ownership_is_refused(url):
    with pytest.raises(BadInput, match="coordination_url") as caught:
        Leadership(url)
    assert "hunter2" not in str(caught.value)
