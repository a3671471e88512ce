"""Copies the lab's hosts, with their servers, in Nova's and placement's tables."""

import sqlalchemy

from nova_uniserver.cloud import marks
from tools.benchmarks.crowded import MIXES
from tools.labcloud import configs

# Above every id of the rows that are copied.
_STRIDE = 10_000
_NUMBER = f"{{0}} + {_STRIDE} * copy"
_UUID = "CONCAT(LPAD(HEX(copy), 8, '0'), SUBSTR({0}, 9))"
_NAME = "CONCAT({0}, '-', copy)"
_ID, _BOTH = {"id": _NUMBER}, {"id": _NUMBER, "uuid": _UUID}
_PROVIDER = {"resource_provider_id": _NUMBER}
#: By table, how each column changes that must differ between copies.
_TABLES = {
    "cell1.services": _BOTH | {"host": _NAME},
    "cell1.compute_nodes": _BOTH
    | {"host": _NAME, "hypervisor_hostname": _NAME, "service_id": _NUMBER},
    "cell1.instances": _BOTH | {"host": _NAME, "node": _NAME, "compute_id": _NUMBER},
    "cell1.instance_extra": _ID | {"instance_uuid": _UUID},
    "cell1.instance_system_metadata": _ID | {"instance_uuid": _UUID},
    "nova_api.host_mappings": _ID | {"host": _NAME},
    "placement.resource_providers": _BOTH
    | {"name": _NAME, "root_provider_id": _NUMBER},
    "placement.inventories": _ID | _PROVIDER,
    "placement.resource_provider_traits": _PROVIDER,
    "placement.consumers": _BOTH,
    "placement.allocations": _ID | _PROVIDER | {"consumer_id": _UUID},
}
#: One host in so many is Unreliable.
UNRELIABLE = 20
# The hosts in one rack.
_RACK = 40


class Crowd:
    def __init__(self) -> None:
        self._engine = sqlalchemy.create_engine(configs.database("cell1"))
        self._copies = 1

    def grow_to(self, hosts: int) -> None:
        copies = hosts // len(MIXES)
        for table in _TABLES:
            self._copy(table, f"seq_{self._copies}_to_{copies - 1}")
        self._copies = copies
        self._run(
            "UPDATE compute_nodes SET stats = JSON_SET(stats, '$.uniserver_state', "
            f"'unreliable') WHERE MOD(id DIV {_STRIDE}, {UNRELIABLE}) = 1",
            "DROP TABLE IF EXISTS our_nodes, our_traits",
            "CREATE TABLE our_nodes (PRIMARY KEY (id)) "
            "SELECT id, stats, cpu_info FROM compute_nodes",
            "CREATE TABLE our_traits SELECT r.* FROM placement.resource_provider_traits"
            " r JOIN placement.traits t ON t.id = r.trait_id "
            f"WHERE INSTR(t.name, '{marks.PREFIX}')",
            f"ANALYZE TABLE {', '.join(_TABLES)}",
        )

    def mark(self, *, ours: bool) -> None:
        """Give the hosts what our service publishes, or only what Nova's does."""
        stats, cpu_info = "o.stats", "o.cpu_info"
        traits = "placement.resource_provider_traits"
        change = f"INSERT IGNORE INTO {traits} SELECT * FROM our_traits"
        if not ours:
            keys = ", ".join(f"'$.{key}'" for key in marks.stats(marks.status(None)))
            stats = f"JSON_REMOVE({stats}, {keys})"
            cpu_info = f"JSON_REMOVE({cpu_info}, '$.uniserver')"
            which = "SELECT DISTINCT trait_id FROM our_traits"
            change = f"DELETE r FROM {traits} r WHERE trait_id IN ({which})"
        self._run(
            "UPDATE compute_nodes c JOIN our_nodes o USING (id) "
            f"SET c.stats = {stats}, c.cpu_info = {cpu_info}",
            change,
        )

    def fill_racks(self) -> None:
        """Put every host into the aggregate of a rack."""
        rack = f"{_STRIDE} + id DIV {_STRIDE * _RACK // len(MIXES)}"
        hosts, racks = "services WHERE topic = 'compute'", f"id >= {_STRIDE}"
        self._run(
            "INSERT IGNORE INTO nova_api.aggregates (id, uuid, name) "
            f"SELECT {rack}, UUID(), CONCAT('rack-', {rack}) FROM {hosts}",
            "INSERT IGNORE INTO nova_api.aggregate_hosts (aggregate_id, host) "
            f"SELECT {rack}, host FROM {hosts}",
            "INSERT IGNORE INTO nova_api.aggregate_metadata "
            "(aggregate_id, `key`, value) "
            f"SELECT id, 'rack', name FROM nova_api.aggregates WHERE {racks}",
        )

    def add_trouble(self) -> None:
        """Publish the Unreliable states for operators too, and lose one rack."""
        self._run(
            "UPDATE compute_nodes SET cpu_info = JSON_SET(cpu_info, "
            "'$.uniserver.status.uniserver_state', 'unreliable') "
            f"WHERE MOD(id DIV {_STRIDE}, {UNRELIABLE}) = 1",
            "UPDATE services SET forced_down = 1 "
            f"WHERE id DIV {_STRIDE * _RACK // len(MIXES)} = 1",
            # In a real fleet, few servers have changed in the last hour.
            "UPDATE instances SET updated_at = updated_at - INTERVAL 1 DAY",
            # Without these, a copied server can be listed but not shown.
            "INSERT IGNORE INTO nova_api.instance_mappings "
            "(instance_uuid, cell_id, project_id, user_id, queued_for_delete) "
            "SELECT i.uuid, c.id, project_id, user_id, 0 "
            "FROM instances i JOIN nova_api.cell_mappings c ON c.name = 'cell1'",
        )

    def hosts(self) -> list[str]:
        rows = self._run("SELECT host FROM services WHERE topic = 'compute'")
        return [host for (host,) in rows]

    def beat(self, silent: str = "") -> None:
        """Give a heartbeat to all services but those of the silent host."""
        for table in ("services", "cell0.services"):
            self._run(
                f"UPDATE {table} SET updated_at = updated_at + INTERVAL 1 SECOND "
                f"WHERE host != '{silent}'"
            )

    def _copy(self, table: str, numbers: str) -> None:
        changes = _TABLES[table]
        columns = [row[0] for row in self._run(f"SHOW COLUMNS FROM {table}")]
        values = ", ".join(changes.get(c, "{0}").format(f"`{c}`") for c in columns)
        original = f"{next(iter(changes))} < {_STRIDE}"
        if table == "cell1.services":
            original += " AND topic = 'compute'"
        self._run(
            "SET foreign_key_checks = 0",
            f"INSERT INTO {table} SELECT {values} FROM (SELECT seq AS copy FROM "
            f"{numbers}) AS copies STRAIGHT_JOIN {table} WHERE {original}",
        )

    def _run(self, *statements: str) -> list[sqlalchemy.Row[tuple[str]]]:
        """Returns the last one's rows."""
        with self._engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement)
            return list(result) if result.returns_rows else []
