import pytest

from nova_uniserver.policy import capabilities
from nova_uniserver.policy.capabilities import Environment, Features

UNKNOWN = Environment()


def codes(has, environment=UNKNOWN, state="active"):
    """For an eviction, a live migration, a cold one and an evacuation."""
    found = (
        capabilities.shelve(state, has, environment),
        capabilities.live_migrate(state, has, environment),
        capabilities.cold_migrate(state, has, environment),
        capabilities.evacuation_state(state)
        or capabilities.evacuate(
            has, environment, local_disk=False, may_lose_data=False
        ),
    )
    return " ".join(each or "-" for each in found)


@pytest.mark.parametrize(
    ("specs", "image", "expected"),
    [
        ({}, {}, "- - - -"),
        ({"hw:pmem": "SMALL"}, {}, "vpmem - vpmem vpmem"),
        ({"accel:device_profile": "fpga"}, {}, "accelerator accelerator accelerator -"),
        ({}, {"hw_tpm_version": "2.0"}, "vtpm vtpm vtpm vtpm"),
        (
            {"hw:tpm_version": "2.0", "hw:tpm_secret_security": "host"},
            {},
            "vtpm - vtpm vtpm",
        ),
        (
            {"hw:tpm_version": "2.0", "hw:tpm_secret_security": "deployment"},
            {},
            "vtpm vtpm - vtpm",
        ),
        ({"hw:mem_encryption": "Yes"}, {}, "- encrypted_memory - -"),
        ({}, {"hw_mem_encryption": "true"}, "- encrypted_memory - -"),
        ({"hw:mem_encryption": "false"}, {}, "- - - -"),
    ],
)
def test_what_a_flavor_or_an_image_forbids(specs, image, expected):
    assert codes(capabilities.features(0, specs, image)) == expected


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("stopped", "- stopped - -"),
        ("paused", "- - paused -"),
        ("rescued", "rescued rescued rescued rescued"),
        ("resized", "resized resized resized -"),
        ("new", "other_state other_state other_state other_state"),
    ],
)
def test_what_a_state_forbids(state, expected):
    assert codes(Features(), state=state) == expected


def test_shares_and_ports():
    assert codes(Features(share=True)) == "share share - share"
    assert codes(Features(ports=frozenset({"direct", "normal"}))) == "- - - -"
    accelerated = Features(ports=frozenset({"accelerator-direct-physical"}))
    assert set(codes(accelerated).split()) == {"accelerator_port"}


@pytest.mark.parametrize(
    ("readable", "expected"), [(True, "- - - -"), (None, "x - x -"), (False, "x x x x")]
)
def test_a_doubt_about_a_key_forbids_only_what_stops_a_guest(readable, expected):
    found = codes(Features(encrypted_volume=True), Environment(readable))
    assert found == expected.replace("x", "encrypted_volume")


@pytest.mark.parametrize(
    ("has", "verifies", "refused"),
    [
        (Features(), True, True),
        (Features(), None, False),
        (Features(signed_image=True), None, True),
        (Features(signed_image=True), False, False),
        (Features(trusted_certificates=True), False, True),
        (Features(root_on_volume=True, signed_image=True), True, False),
    ],
)
def test_a_snapshot_that_would_be_refused_is_not_made(has, verifies, refused):
    found = capabilities.shelve("active", has, Environment(verifies_images=verifies))
    assert found == ("signed_image" if refused else None)


def test_sr_iov_ports_are_unplugged_once_and_once_more_if_it_is_urgent():
    allowed = {
        urgent: [
            n for n in range(4) if not capabilities.live_migrate_again(n, urgent=urgent)
        ]
        for urgent in (False, True)
    }
    assert allowed == {False: [0], True: [0, 1]}
