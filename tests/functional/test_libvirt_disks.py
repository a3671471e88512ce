"""What Nova's libvirt driver removes, with the shim and without it."""

from tests.functional import releases
from tests.functional.test_libvirt_shim import run

pytestmark = releases.CLAIMS

SERVER = """
import pathlib
from unittest import mock
from nova import context, exception
from nova.storage import rbd_utils
from nova.virt import fake
from nova_uniserver.cloud.marks.host_summary import HostSummary
from nova_uniserver.compute.guests import store
from nova_uniserver.conf import register
from nova_uniserver.policy.scheduling.placement import HostStatus

register(config.CONF)
config.CONF.set_override("instances_path", sys.argv[1])
config.CONF.set_override("images_type", "rbd", "libvirt")
stock = nova_driver.load_compute_driver(None, "libvirt.LibvirtDriver")
stock.virtapi = shim.virtapi = fake.FakeVirtAPI()
shim.uniserver_summary = lambda: HostSummary(HostStatus())
objects.Instance.save = lambda *args, **more: None
admin, UUID = context.get_admin_context(), "11111111-1111-1111-1111-111111111111"

def server(host, task):
    return objects.Instance(
        admin, id=1, uuid=UUID, host=host, task_state=task, system_metadata={},
        image_ref="", resources=None, migration_context=None, cleaned=False,
        flavor=objects.Flavor(extra_specs={}), kernel_id="", ramdisk_id="",
    )
"""
FAILED_SPAWN = """
def removes_images(driver, instance, error):
    guest = mock.Mock()
    waiting = mock.MagicMock()
    waiting.return_value.__exit__.side_effect = error
    with (
        mock.patch.object(rbd_utils, "RBDDriver") as ceph,
        mock.patch.object(driver, "_create_guest", return_value=guest),
        mock.patch.object(driver.virtapi, "wait_for_instance_event", waiting),
        mock.patch.object(driver._host, "delete_secret"),
    ):
        try:
            # spawn() passes this flag once it has made any disk, such as one for swap.
            driver._create_guest_with_network(
                admin, "", instance, [], {}, cleanup_instance_disks=True
            )
        except (exception.VirtualInterfaceCreateException, OSError):
            return ceph().cleanup_volumes.called

evacuated = server("elsewhere", "rebuild_spawning")
new = server(config.CONF.host, "spawning")
timeout = getattr(exception, "InstanceEventTimeout", OSError)
finish([
    [removes_images(stock, evacuated, error), removes_images(shim, evacuated, error),
     removes_images(shim, new, error)]
    for error in (timeout(), OSError())
])
"""
MIGRATION_BACK = """
folder = pathlib.Path(sys.argv[1], UUID)

def outcome(driver, file="console.log", shared_path=False, file_system="ext4"):
    folder.mkdir(exist_ok=True)
    (folder / file).write_text("old")
    data = objects.LibvirtLiveMigrateData(
        is_shared_block_storage=True, is_shared_instance_path=shared_path,
        block_migration=False, instance_relative_path=UUID,
    )
    try:
        with mock.patch.object(store, "_file_system", return_value=file_system):
            driver.pre_live_migration(admin, server("a", None), {}, [], None, data)
    except exception.DestinationDiskExists:
        return "refused"
    return "kept" if (folder / file).read_text() == "old" else "made anew"

finish([
    outcome(stock), outcome(shim), outcome(shim, shared_path=True),
    outcome(shim, file_system="nfs4"), outcome(shim, "disk"),
])
"""


def test_a_spawn_that_fails_in_an_evacuation_removes_no_rbd_image(tmp_path):
    assert run(SERVER + FAILED_SPAWN, str(tmp_path)) == [[True, False, True]] * 2


def test_an_old_folder_goes_unless_it_may_be_in_use_or_holds_a_disk(tmp_path):
    found = run(SERVER + MIGRATION_BACK, str(tmp_path))
    assert found == ["refused", "made anew", "kept", "refused", "refused"]
