"""A database with the tables that Debian 12's rasdaemon creates, and two newer ones."""

import contextlib
import re
import sqlite3
from pathlib import Path

#: What rasdaemon has stored of the errors in tests/kernel.
RECORDED = (Path(__file__).parent / "cases/rasdaemon.sql").read_text()
_TABLE = r"CREATE TABLE (\w+) \(id INTEGER PRIMARY KEY, timestamp TEXT, (.*)\);"
TABLES = dict(re.findall(_TABLE, RECORDED)) | {
    "memory_failure_event": "pfn TEXT",
    "disk_errors": "dev TEXT",
}


class Ras:
    def __init__(self, path, tables=TABLES):
        self.path = path
        for name, columns in tables.items():
            start = "id INTEGER PRIMARY KEY, timestamp TEXT"
            self.sql(f"CREATE TABLE {name} ({start}, {columns})")

    def sql(self, statement, values=()):
        with contextlib.closing(sqlite3.connect(self.path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute(statement, values)

    def add(self, table, timestamp="2024-02-01 00:00:00 +0000", **row):
        row["timestamp"] = timestamp
        marks = ", ".join("?" * len(row))
        self.sql(
            f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()]
        )

    def memory(self, count=1, kind="Corrected", label="DIMM_A1", **more):
        self.add("mc_event", err_count=count, err_type=kind, label=label, **more)

    def fill(self, rows):
        self.sql(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?) "
            "INSERT INTO mc_event (timestamp, err_count, err_type, label, address) "
            "SELECT i, 1, 'Corrected', 'DIMM_A1', "
            "64 * (i + (SELECT coalesce(max(id), 0) FROM mc_event)) FROM n",
            [rows],
        )
