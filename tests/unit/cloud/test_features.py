"""What the commands learn about a server from Nova, Neutron, Cinder and Glance."""

import pytest
from keystoneauth1 import access as tokens
from keystoneauth1 import fixture, session
from keystoneauth1.identity import access as identity

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.features import FeatureReader
from nova_uniserver.cloud.server import Server
from nova_uniserver.conf.auth import Access

ENDPOINTS = {
    "compute": "http://compute.invalid/v2.1",
    "network": "http://network.invalid",
    "volumev3": "http://volume.invalid/v3/project",
    "image": "http://image.invalid/v2",
}
SERVER = Server(
    *("s", "name", "project", "user", "active", None, "a", "a", 1, False, False),
    flavor={"ephemeral": 0},
    updated="",
    has_volumes=True,
    image="i",
)


@pytest.fixture
def reader(requests_mock):
    """Beside a Nova that shows neither shares nor an image's properties."""
    token = fixture.V3Token(project_id="project")
    for kind, url in ENDPOINTS.items():
        token.add_service(kind).add_standard_endpoints(public=url)
    compute, network, volume, image = ENDPOINTS.values()
    for part in ("", "/shares"):
        requests_mock.get(f"{compute}/servers/s{part}", status_code=406)
    for url, answer in {
        f"{compute}/servers/s/os-volume_attachments": {
            "volumeAttachments": [{"volumeId": "v"}]
        },
        f"{network}/v2.0/ports?device_id=s": {
            "ports": [{"binding:vnic_type": "direct"}]
        },
        f"{volume}/volumes/v": {"volume": {"encrypted": True}},
        f"{image}/images/i": {"hw_tpm_version": "2.0"},
    }.items():
        requests_mock.get(url, json=answer)
    login = identity.AccessInfoPlugin(tokens.create(body=token, auth_token="token"))
    return FeatureReader(ComputeApi(Access(session.Session(login))))


def test_ports_volumes_and_the_image_come_from_their_own_services(
    reader, requests_mock
):
    has = reader.read(SERVER)
    assert (has.direct_ports, has.encrypted_volume, has.vtpm) == (True, True, True)
    # Cinder refuses this header unless it names the service "volume".
    (asked,) = (
        r for r in requests_mock.request_history if r.netloc == "volume.invalid"
    )
    assert "OpenStack-API-Version" not in asked.headers


def test_a_service_that_is_down_is_asked_once_and_hides_no_other(reader, requests_mock):
    ports = requests_mock.get(f"{ENDPOINTS['network']}/v2.0/ports", status_code=503)
    for _ in range(2):
        has = reader.read(SERVER)
        assert (has.direct_ports, has.encrypted_volume) == (False, True)
    assert ports.call_count == 1


def test_a_refusal_hides_no_later_answer(reader, requests_mock):
    answers = [{"status_code": 500}, {"json": {"volume": {"encrypted": True}}}]
    requests_mock.get(f"{ENDPOINTS['volumev3']}/volumes/v", answers)
    assert [reader.read(SERVER).encrypted_volume for _ in answers] == [False, True]


def test_an_image_is_read_once(reader, requests_mock):
    assert reader.read(SERVER).vtpm and reader.read(SERVER).vtpm
    assert [r.netloc for r in requests_mock.request_history].count("image.invalid") == 1
