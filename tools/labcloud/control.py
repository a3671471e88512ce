"""The control node: the switches, the stores and the control plane."""

import functools
import json
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent import futures
from typing import ClassVar

from tools.labcloud import bmc, configs, switches, units
from tools.labcloud.ceph_profile import ceph
from tools.labcloud.node import Command, Node
from tools.labcloud.plan import (
    APIS,
    CONTROL,
    ETC,
    HOME,
    STORAGE_ADDRESS,
    Options,
    Plan,
    queue,
    write_ini,
)

VOLUME = "instances"
#: One is active, and the other stands by.
RECOVERY = ("recovery-1", "recovery-2")

_MODULES = {
    "keystone": "keystone.wsgi.api",
    "glance": "glance.wsgi.api",
    "neutron": "neutron.wsgi.api",
    "placement": "placement.wsgi.api",
    "nova-api": "nova.wsgi.osapi_compute",
    "cinder": "cinder.wsgi.api",
}
_CONDUCTORS = {"conductor": "nova", "cell-conductor": "nova-cell1"}
#: The daemons of the Ceph profile: the configuration, and what each logs once it works.
_OTHER_DAEMONS = {
    "neutron-rpc-server": ("neutron", rb"Starting RPC|AMQP RPC server starting"),
    "cinder-scheduler": ("cinder", rb"Starting cinder-scheduler node"),
    "cinder-volume": ("cinder", rb"Driver post RPC initialization completed"),
}
_CONFIGURED = {
    f"OS_{project}_CONFIG_DIR": str(configs.DIRECTORY)
    for project in ("KEYSTONE", "GLANCE", "NEUTRON", "PLACEMENT", "NOVA")
} | {"OS_NEUTRON_CONFIG_FILES": "neutron.conf"}
# Erlang's schedulers would otherwise spin on the few cores.
_NO_SPINNING = "+sbwt none +sbwtdcpu none +sbwtdio none"
_MARIADB = ("--no-defaults", "--user=root", "--datadir=/run/mariadb")


class Control(Node):
    units: ClassVar = {
        "scheduler": units.SCHEDULER,
        **dict.fromkeys(RECOVERY, units.RECOVERY),
    }

    def __init__(self, plan: Plan) -> None:
        super().__init__(CONTROL)
        self.plan = plan

    def boot(self, options: Options) -> None:
        self.power_on()
        for switch in switches.of(self.plan):
            switch.create()
        configs.write_all(self.plan, options)
        (configs.DIRECTORY / "api-paste.ini").symlink_to(ETC / "nova/api-paste.ini")

    def start(self, service: str) -> None:
        """Start the queue, the database, an API or a daemon, and wait for it."""
        if service == "rabbitmq":
            self._start_queue()
        elif service == "mariadb":
            self._start_mariadb()
        elif service in APIS:
            self._start_api(service)
        elif service in ceph.DAEMONS:
            ceph.Cluster().start(service)
        elif service in RECOVERY:
            files = configs.path("nova"), configs.RECOVERY_OVERRIDES
            self.start_nova(service, units.RECOVERY.command(*files))
        elif service in self.units:
            self.start_nova(service, self.units[service].command(configs.path("nova")))
        elif service in _CONDUCTORS:
            config = configs.path(_CONDUCTORS[service])
            self.start_nova(service, ["nova-conductor", f"--config-file={config}"])
        else:
            name, line = _OTHER_DAEMONS[service]
            command = [service, f"--config-file={configs.path(name)}"]
            self.start_until_logged(service, command, line)

    def restart_ours(self, *, stock: bool) -> None:
        """Restart the scheduler and the recovery services, or run Nova's scheduler."""
        for service in ("scheduler", *RECOVERY):
            self.stop(service)
        if stock:
            command: Command = ["nova-scheduler", "--config-file", configs.path("nova")]
            self.start_nova("scheduler", command)
        else:
            in_parallel(
                *(functools.partial(self.start, s) for s in ("scheduler", *RECOVERY))
            )

    def configure_recovery(self, options: Options) -> None:
        """Set the options that the recovery services add from their next start."""
        write_ini(configs.RECOVERY_OVERRIDES, options)

    def start_recovery(self) -> None:
        in_parallel(*(functools.partial(self.start, each) for each in RECOVERY))

    def stop_recovery(self) -> None:
        for service in RECOVERY:
            self.stop(service)

    def start_database(self) -> None:
        self.run(["mariadb-install-db", *_MARIADB, "--skip-test-db"], "mariadb")
        self.start("mariadb")
        script = "".join(f"CREATE DATABASE {name};" for name in configs.DATABASES)
        client = ["mariadb", "--no-defaults", "--socket=/run/mariadb.sock"]
        self.run([*client, "-e", script], "mariadb")

    def start_fencing(self) -> None:
        """Start the BMCs, and the Redis that holds the recovery services' lock."""
        where = ["-keyout", str(bmc.CERTIFICATE), "-out", str(bmc.CERTIFICATE)]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        self.run(["openssl", "req", "-x509", "-subj", "/CN=bmc", *key, *where], "bmc")
        # The released commit does not know that device.
        blocklists = self.plan.ceph and not self.plan.release
        last_level = ceph.fence_devices(self.plan) if blocklists else ""
        configs.DEVICES.write_text(bmc.devices(self.plan) + last_level)
        own_lab = {"UNISERVER_LAB_DIR": str(HOME)}
        self.spawn("bmc", ["python", "-m", "tools.labcloud.bmc"], own_lab)
        self.spawn("redis", ["redis-server", "--bind", "127.0.0.1", "--save", ""])
        last = bmc.Bmc(self.plan, self.plan.hosts[-1])
        self.await_service("bmc", lambda: self.listens(last.port))
        self.await_service("redis", lambda: self.listens(6379))

    def active_recovery(self) -> str | None:
        for service in RECOVERY:
            roles = re.findall(r"EVENT role: (.*)", self.log(service).read_text())
            if self.service_pid(service) and roles and "active one" in roles[-1]:
                return service
        return None

    def _start_mariadb(self) -> None:
        tuning = [
            "--skip-grant-tables",
            "--bind-address=127.0.0.1",
            "--socket=/run/mariadb.sock",
            "--max-connections=1000",
            "--character-set-server=utf8mb3",
            # The tables of 10,000 hosts fit. It is taken only as it is needed.
            "--innodb-buffer-pool-size=2G",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        self.spawn("mariadb", ["mariadbd", *_MARIADB, *tuning])
        self.await_service("mariadb", lambda: self.listens(3306))

    def start_storage(self) -> None:
        """Start Gluster, since libvirt takes only a network file system for shared."""
        volfile = self.home / "glusterd.vol"
        volfile.write_text(
            "volume management\n type mgmt/glusterd\n"
            " option working-directory /var/lib/glusterd-lab\n"
            " option transport-type socket\n"
            f" option transport.socket.bind-address {STORAGE_ADDRESS}\nend-volume\n"
        )
        self.spawn("gluster", ["glusterd", "-N", "-f", volfile, "--log-file=-"])
        self.await_service("gluster", lambda: self.listens(24007))
        settings = {
            # Each host must see at once what another has written.
            **dict.fromkeys(("stat-prefetch", "quick-read", "write-behind"), "off"),
            "open-behind": "off",
            # A dead host's locks on its disks must not outlast it for long.
            "server.tcp-user-timeout": "5",
            "server.keepalive-time": "2",
            "server.keepalive-interval": "1",
        }
        gluster = ["gluster", "--mode=script", "volume"]
        for arguments in (
            ["create", VOLUME, f"{STORAGE_ADDRESS}:/run/brick", "force"],
            ["set", VOLUME, *(word for pair in settings.items() for word in pair)],
            ["start", VOLUME],
        ):
            self.run([*gluster, *arguments], "gluster")

    def prepare_keystone(self) -> None:
        owner = ["--keystone-user=root", "--keystone-group=root"]
        self._manage("keystone", "keystone", "db_sync")
        self._manage("keystone", "keystone", "fernet_setup", *owner)
        self._manage(
            "keystone",
            "keystone",
            "bootstrap",
            "--bootstrap-region-id=RegionOne",
            f"--bootstrap-public-url={self.plan.url('keystone', inside=False)}",
            f"--bootstrap-internal-url={self.plan.url('keystone')}",
        )

    def prepare_others(self) -> None:
        self._manage("placement", "placement", "db", "sync")
        self._manage("glance", "glance-api", "db_sync")
        self._manage("neutron-db", "neutron", "upgrade", "heads")

    def prepare_cinder(self) -> None:
        # Its API looks for its configuration only in the usual places.
        self.run(["mkdir", "-p", "/etc/cinder", "/run/cinder"])
        self.run(["ln", "-sf", configs.path("cinder"), "/etc/cinder/cinder.conf"])
        self._manage("cinder", "cinder", "db", "sync")

    def prepare_nova(self) -> None:
        cell0, cell1 = configs.database("cell0"), configs.database("cell1")
        self._manage("nova", "nova", "api_db", "sync")
        self._manage(
            "nova", "nova", "cell_v2", "map_cell0", f"--database_connection={cell0}"
        )
        self._manage(
            "nova",
            "nova",
            "cell_v2",
            "create_cell",
            "--name=cell1",
            f"--database_connection={cell1}",
            f"--transport-url={queue(self.plan, 'cell1')}",
        )
        for config in ("nova", "nova-cell1"):
            self._manage("nova", config, "db", "sync", "--local_cell")

    def discover_hosts(self) -> None:
        self._manage("nova", "nova", "cell_v2", "discover_hosts")

    def _manage(self, project: str, config: str, *arguments: str) -> None:
        command: Command = [f"{project}-manage", "--config-file", configs.path(config)]
        secret = {"OS_BOOTSTRAP_PASSWORD": self.plan.password}
        self.run([*command, *arguments], f"{project}-manage", secret)

    def _start_queue(self) -> None:
        everything = {"user": "lab", "configure": ".*", "write": ".*", "read": ".*"}
        vhosts = ("top", "cell1")
        definitions = self.home / "rabbitmq.json"
        definitions.write_text(
            json.dumps(
                {
                    "users": [
                        {
                            "name": "lab",
                            "password": self.plan.secret("queue"),
                            "tags": "",
                        }
                    ],
                    "vhosts": [{"name": name} for name in vhosts],
                    "permissions": [{"vhost": name, **everything} for name in vhosts],
                }
            )
        )
        config = self.home / "rabbitmq.conf"
        config.write_text(f"load_definitions = {definitions}\nlog.console = true\n")
        env = {
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_CONF_ENV_FILE": "/run/none",
            "RABBITMQ_ENABLED_PLUGINS_FILE": "/run/rabbitmq-plugins",
            "RABBITMQ_MNESIA_BASE": "/run/rabbitmq",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _NO_SPINNING,
        }
        self.spawn("rabbitmq", ["/usr/lib/rabbitmq/bin/rabbitmq-server"], env)
        self.await_service("rabbitmq", lambda: self.listens(5672))

    def _start_api(self, api: str) -> None:
        port = self.plan.ports[api]
        # A socket stays in the namespace that made it. This one lets clients on the
        # machine in, without a link to the machine's network.
        with socket.create_server(("127.0.0.1", port)) as outside:
            serve = ["python", "-m", "tools.labcloud.wsgi", _MODULES[api]]
            command = [*serve, str(port), str(outside.fileno())]
            self.spawn(api, command, _CONFIGURED, [outside.fileno()])
        self.await_service(api, lambda: answers(port))


def in_parallel(*jobs: Callable[[], object]) -> None:
    with futures.ThreadPoolExecutor(max_workers=6) as pool:
        for job in [pool.submit(job) for job in jobs]:
            job.result()


def answers(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"http://127.0.0.1:{port}/", timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError:
        return False
    return True
