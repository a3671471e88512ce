"""The probe of a host's second address, on loopback."""

import dataclasses
import socket
from concurrent import futures

import pytest

from nova_uniserver import conf
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.recovery import probes
from nova_uniserver.policy.recovery.probes import Sign
from nova_uniserver.recovery.detection import probe


def settings(tmp_path, *lines):
    path = tmp_path / "nova.conf"
    path.write_text("\n".join(["[uniserver_fencing]", *lines]))
    return conf.fencing.settings(conf.load([str(path)]))


def test_a_host_that_answers_only_at_its_second_address_is_alive(tmp_path):
    own = settings(
        tmp_path, "second_address = {short}.0.0.2", "probe_command = false {host}"
    )
    with (
        socket.create_server(("127.0.0.2", 0)) as second,
        futures.ThreadPoolExecutor() as pool,
    ):
        port = second.getsockname()[1]
        second.settimeout(10)
        # The first address takes connections and never answers.
        with socket.create_server(("127.0.0.1", port)):
            pool.submit(lambda: second.accept()[0].close())
            own = dataclasses.replace(own, probe_ports=[port], probe_timeout=1)
            (replies,) = probe.replies(["127.0.0.1"], own)
    assert probes.sign_of_life(replies, []) is Sign.SECOND_ADDRESS


@pytest.mark.parametrize(
    "lines",
    [
        ["second_address = storage"],
        ["second_address = {host}-a, {host}-b"],
        ["second_address = {name}-storage"],
        ["second_address = {host}-storage", "probe_ports ="],
        ["second_address = {host}-storage", "probe_command ="],
    ],
)
def test_a_second_address_that_could_not_be_probed_is_refused(tmp_path, lines):
    with pytest.raises(BadInput, match="second_address"):
        settings(tmp_path, *lines)
