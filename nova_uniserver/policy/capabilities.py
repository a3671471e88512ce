"""Decides which operations are possible for a server.

Each function returns None if the operation is possible, or else the obstacle. An
operation counts as impossible if Nova refuses it, and also if Nova would begin it and
then lose data or leave the server down.
"""

import dataclasses
import enum
from collections.abc import Mapping

from nova_uniserver.policy.reasons import Reason

#: The seconds for which a failed migration that unplugged SR-IOV ports is remembered.
UNPLUG_MEMORY = 7 * 86400.0
#: Of a server that has a snapshot when shelved. Glance allows 255 characters.
LONGEST_NAME = 255 - len("-shelved")
ACCELERATOR_PORTS = frozenset({"accelerator-direct", "accelerator-direct-physical"})
#: The types of port that libvirt's driver takes from a guest to live-migrate it.
DIRECT_PORTS = frozenset({"direct", "direct-physical", "remote-managed", "vdpa"})

_TRUE = ("1", "t", "true", "on", "y", "yes")


class Obstacle(enum.StrEnum):
    """A reason code. Those for a state have the value of Nova's vm_state."""

    text: str

    def __new__(cls, code: str, text: str = "") -> "Obstacle":
        member = str.__new__(cls, code)
        member._value_, member.text = code, text
        return member

    @property
    def reason(self) -> Reason:
        return Reason(self.value, self.text)

    BUILDING = "building", "it is being built"
    STOPPED = "stopped", "it is stopped"
    PAUSED = "paused", "it is paused"
    SUSPENDED = "suspended", "it is suspended"
    RESCUED = "rescued", "it is rescued"
    RESIZED = "resized", "its resize awaits confirmation"
    ERROR = "error", "it is in ERROR"
    # Its owner may have deleted the snapshot, so an offload could lose its only disk.
    SHELVED = "shelved", "it is shelved, but its disk is still on its host"
    SOFT_DELETED = "soft-delete", "it is soft-deleted"
    OTHER_STATE = "other_state", "its state does not allow it"

    EXEMPT = "exempt", "it is exempt"
    LOCKED = "locked", "it is locked"
    BUSY = "busy", "it is busy with a task"

    EPHEMERAL_DISK = "ephemeral_disk", "its ephemeral disk would be lost"
    LOCAL_DISK = "local_disk", "its disk is local, and would be lost"
    VPMEM = "vpmem", "the data in its persistent memory would be lost"
    SHARE = "share", "it has a Manila share"
    ACCELERATOR = "accelerator", "it has an accelerator"
    ACCELERATOR_PORT = "accelerator_port", "it has an accelerator's port"
    PASSTHROUGH = "passthrough", "it has a passthrough device"
    VTPM = "vtpm", "it has a vTPM"
    ENCRYPTED_MEMORY = "encrypted_memory", "its memory is encrypted"
    ENCRYPTED_VOLUME = "encrypted_volume", "it has a volume whose key we may not read"
    SIGNED_IMAGE = "signed_image", "its snapshot would fail the check of signatures"
    LONG_NAME = "long_name", "its name is too long for the name of its snapshot"
    OLD_NOVA = "old_nova", "this Nova could cold-migrate it to an Unreliable host"
    PORTS_UNPLUGGED = (
        "ports_unplugged",
        "its migration has failed, and another would unplug its SR-IOV ports again",
    )


_STATES = {each.value: each for each in Obstacle}


@dataclasses.dataclass(frozen=True, slots=True)
class Features:
    """A server's devices and properties. One that could not be read is absent."""

    ephemeral_disk: bool = False
    vpmem: bool = False
    accelerator: bool = False
    #: A PCI device that has not been declared able to migrate.
    passthrough: bool = False
    vtpm: bool = False
    #: Who can read the secret of its vTPM: the user, the host or the deployment.
    vtpm_security: str = "user"
    encrypted_memory: bool = False
    signed_image: bool = False
    trusted_certificates: bool = False
    root_on_volume: bool = False
    encrypted_volume: bool = False
    share: bool = False
    #: Longer than LONGEST_NAME.
    long_name: bool = False
    #: The vnic_type of each of its ports.
    ports: frozenset[str] = frozenset()

    @property
    def direct_ports(self) -> bool:
        return not self.ports.isdisjoint(DIRECT_PORTS)


@dataclasses.dataclass(frozen=True, slots=True)
class Environment:
    """What is known about the cloud around a server. None stands for unknown."""

    #: Whether our user may read the keys of other projects' volumes.
    reads_volume_keys: bool | None = None
    #: Whether hosts refuse an image that has no signature.
    verifies_images: bool | None = None


def features(
    ephemeral_gb: int, extra_specs: Mapping[str, str], image: Mapping[str, str]
) -> Features:
    """Return the features that a server's flavor and its image's properties show."""
    encryption = (extra_specs.get("hw:mem_encryption"), image.get("hw_mem_encryption"))
    return Features(
        ephemeral_disk=bool(ephemeral_gb),
        vpmem=bool(extra_specs.get("hw:pmem")),
        accelerator=bool(extra_specs.get("accel:device_profile")),
        passthrough=bool(extra_specs.get("pci_passthrough:alias")),
        vtpm=bool(extra_specs.get("hw:tpm_version") or image.get("hw_tpm_version")),
        vtpm_security=extra_specs.get("hw:tpm_secret_security") or "user",
        encrypted_memory=any(str(each).strip().lower() in _TRUE for each in encryption),
        signed_image=bool(image.get("img_signature")),
    )


def shelve(state: str, has: Features, environment: Environment) -> Obstacle | None:
    """Return why the server cannot be shelved, or would not come back whole.

    Another victim can be chosen, so a doubt about its return is an obstacle.
    """
    verified = environment.verifies_images
    # Anybody can give an image that property, so it counts only where no host tells.
    verified = has.signed_image if verified is None else verified
    return _state(state, "active", "stopped", "paused", "suspended") or _first(
        (has.ephemeral_disk, Obstacle.EPHEMERAL_DISK),
        (has.vpmem, Obstacle.VPMEM),
        (has.share, Obstacle.SHARE),
        (has.accelerator, Obstacle.ACCELERATOR),
        (has.ports & ACCELERATOR_PORTS, Obstacle.ACCELERATOR_PORT),
        (has.vtpm, Obstacle.VTPM),
        (
            has.encrypted_volume and not environment.reads_volume_keys,
            Obstacle.ENCRYPTED_VOLUME,
        ),
        (
            (verified or has.trusted_certificates) and not has.root_on_volume,
            Obstacle.SIGNED_IMAGE,
        ),
        (has.long_name and not has.root_on_volume, Obstacle.LONG_NAME),
    )


def live_migrate(
    state: str, has: Features, environment: Environment
) -> Obstacle | None:
    """Return why the server cannot be live-migrated.

    A destination that gets no volume key fails before the guest is touched, so that
    is tried unless it is known to fail.
    """
    return _state(state, "active", "paused") or _first(
        (has.share, Obstacle.SHARE),
        (has.accelerator, Obstacle.ACCELERATOR),
        (has.ports & ACCELERATOR_PORTS, Obstacle.ACCELERATOR_PORT),
        (has.passthrough, Obstacle.PASSTHROUGH),
        (has.encrypted_memory, Obstacle.ENCRYPTED_MEMORY),
        (has.vtpm and has.vtpm_security != "host", Obstacle.VTPM),
        (_lacks_key(has, environment), Obstacle.ENCRYPTED_VOLUME),
    )


def live_migrate_again(unplugged: int, *, urgent: bool) -> Obstacle | None:
    """Return why a server is not tried again, after this many failures unplugged it.

    Each attempt cuts the guest off its SR-IOV networks. It gets one, and a second if
    its host is about to fail.
    """
    return Obstacle.PORTS_UNPLUGGED if unplugged >= (2 if urgent else 1) else None


def cold_migrate(
    state: str, has: Features, environment: Environment
) -> Obstacle | None:
    """Return why the server cannot be cold-migrated.

    Its guest is shut down first, so a doubt about its start is an obstacle.
    """
    # The destination calls Barbican with our token, unless the secret is Nova's own.
    gets_secret = has.vtpm_security == "deployment" or environment.reads_volume_keys
    return _state(state, "active", "stopped") or _first(
        (has.vpmem, Obstacle.VPMEM),
        (has.accelerator, Obstacle.ACCELERATOR),
        (has.ports & ACCELERATOR_PORTS, Obstacle.ACCELERATOR_PORT),
        (has.vtpm and not gets_secret, Obstacle.VTPM),
        (
            has.encrypted_volume and not environment.reads_volume_keys,
            Obstacle.ENCRYPTED_VOLUME,
        ),
    )


def evacuation_state(state: str) -> Obstacle | None:
    """Return why this state forbids an evacuation. Some states need a reset first."""
    return _state(state, "active", "stopped", "error", "resized", "paused", "suspended")


def evacuate(
    has: Features, environment: Environment, *, local_disk: bool, may_lose_data: bool
) -> Obstacle | None:
    """Return why the server cannot be evacuated.

    It is down already, so an evacuation is tried unless it is known to fail.
    """
    return _first(
        (has.share, Obstacle.SHARE),
        (has.ports & ACCELERATOR_PORTS, Obstacle.ACCELERATOR_PORT),
        (has.vtpm, Obstacle.VTPM),
        (_lacks_key(has, environment), Obstacle.ENCRYPTED_VOLUME),
        (local_disk and not may_lose_data, Obstacle.LOCAL_DISK),
        (has.vpmem and not may_lose_data, Obstacle.VPMEM),
    )


def _lacks_key(has: Features, environment: Environment) -> bool:
    return has.encrypted_volume and environment.reads_volume_keys is False


def _state(state: str, *allowed: str) -> Obstacle | None:
    return None if state in allowed else _STATES.get(state, Obstacle.OTHER_STATE)


def _first(*checks: tuple[object, Obstacle]) -> Obstacle | None:
    return next((obstacle for applies, obstacle in checks if applies), None)
