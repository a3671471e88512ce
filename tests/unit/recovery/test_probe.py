"""The probe's own limits, on loopback."""

import dataclasses
import errno
import socket

import pytest

from nova_uniserver import conf
from nova_uniserver.policy.recovery.probes import Reply
from nova_uniserver.recovery.detection import probe

SETTINGS = conf.fencing.settings(conf.load())


def test_a_lack_of_file_descriptors_does_not_pass_for_a_dead_host(monkeypatch):
    def no_socket(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    settings = dataclasses.replace(SETTINGS, probe_command=["false"])
    monkeypatch.setattr(socket, "socket", no_socket)
    with pytest.raises(ExceptionGroup):
        probe.responds("127.0.0.1", settings)


def test_many_hosts_are_probed_on_a_port_on_which_a_witness_responds():
    with socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = [each.getsockname()[1] for each in (mute, closed)]
        settings = dataclasses.replace(SETTINGS, probe_ports=ports, probe_timeout=0.2)
        witness = dict(zip(map(str, ports), (Reply.HANG, Reply.REFUSAL), strict=True))
        assert probe.responsive(["127.0.0.1"], [witness], settings) == ["127.0.0.1"]
        assert probe.responsive(["127.0.0.1"], [], settings) == []
