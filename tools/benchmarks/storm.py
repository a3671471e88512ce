"""What a storm of errors, each at a new address, does to a compute service."""

import contextlib
import ctypes
import multiprocessing
import os
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RATE, QUIET, STORM = 100_000, 8, 45
_BATCH, _SAMPLE = 10_000, 0.02
_TABLE = (
    "CREATE TABLE mc_event (id INTEGER PRIMARY KEY, timestamp TEXT, err_count INTEGER,"
    " err_type TEXT, err_msg TEXT, label TEXT, address INTEGER, grain INTEGER,"
    " driver_detail TEXT)"
)
_ROWS = (
    "WITH RECURSIVE n(i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n LIMIT ?) "
    "INSERT INTO mc_event SELECT i, ?, 1, 'Corrected', 'memory read error', 'DIMM_A1',"
    " i * 64, 5, printf('rank:0 bg:1 ba:2 row:%#x col:%#x', i >> 7, i & 127) FROM n"
)


def run() -> dict[str, Any]:
    """A compute service under 100,000 errors a second, each at a new address."""
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as root:
        return _measure(Path(root))


def _measure(root: Path) -> dict[str, Any]:
    # Only this benchmark imports Nova into its own process.
    from nova_uniserver.compute.health import state_file
    from nova_uniserver.demo.cloud import Cloud
    from nova_uniserver.demo.machine import Machine

    with contextlib.closing(sqlite3.connect(root / "ras.db")) as database:
        database.execute(_TABLE)
    options: dict[str, dict[str, Any]] = {
        "DEFAULT": {"report_interval": 1},
        "uniserver": {"poll_interval": 10},
        "uniserver_sources": {
            # Beside EDAC's counters, a storm would count without its places.
            "enabled": ["rasdaemon"],
            "rasdaemon_db": str(root / "ras.db"),
            "rasdaemon_process": "",
        },
    }
    processes = multiprocessing.get_context("spawn")
    written: Any = processes.Value(ctypes.c_int64, 0, lock=False)
    writer = processes.Process(target=_write, args=(root, written), daemon=True)
    with Cloud(options) as cloud:
        cloud.start(Machine("a"))
        path = state_file.location(str(cloud.directory), "a")
        quiet = _watch(path, QUIET)
        writer.start()
        while not written.value and writer.is_alive():
            time.sleep(_SAMPLE)
        first, began = written.value, time.monotonic()
        storm = _watch(path, STORM)
        rate = (written.value - first) / (time.monotonic() - began)
        writer.terminate()
        writer.join()
    return {
        "errors_per_second": round(rate),
        "rows_written": written.value,
        "rss_growth_mib": round(storm["rss_mib"] - quiet["rss_mib"], 1),
        "quiet": quiet,
        "storm": storm,
    }


def _watch(path: Path, seconds: float) -> dict[str, Any]:
    """Follow the memory, the state file and the heartbeats in Nova's database."""
    from nova import context, objects

    from nova_uniserver.compute.health import state_file

    admin, began = context.get_admin_context(), time.monotonic()
    rss, size, gap, beat, reports, saved = 0, 0, 0.0, began, None, None
    unreliable_after, rows_read = None, 0
    while (now := time.monotonic()) < began + seconds:
        rss = max(rss, int(Path("/proc/self/statm").read_text().split()[1]))
        count = objects.Service.get_by_compute_host(admin, "a").report_count
        gap = max(gap, now - beat)
        beat, reports = beat if count == reports else now, count
        if path.exists() and (stat := path.stat()).st_mtime_ns != saved:
            size, saved = max(size, stat.st_size), stat.st_mtime_ns
            if record := state_file.load(path):
                ends = record.cursors.get("rasdaemon", {}).get("places", {})
                rows_read = ends.get("mc_event", [0])[0]
                if record.health.state != "reliable" and unreliable_after is None:
                    unreliable_after = round(now - began, 1)
        time.sleep(_SAMPLE)
    return {
        "rss_mib": round(rss * os.sysconf("SC_PAGE_SIZE") / 2**20, 1),
        "state_file_kib": round(size / 1024, 1),
        "longest_heartbeat_gap": round(gap, 2),
        "unreliable_after": unreliable_after,
        "rows_read": rows_read,
    }


def _write(root: Path, written: ctypes.c_int64) -> None:
    """Stand in for the kernel and rasdaemon, which would commit each row by itself."""
    database = sqlite3.connect(root / "ras.db", timeout=0, isolation_level=None)
    database.execute("PRAGMA synchronous = OFF")
    began, rows = time.monotonic(), 0
    while True:
        database.execute(_ROWS, [rows + 1, _BATCH, time.strftime("%F %T %z")])
        written.value = rows = rows + _BATCH
        time.sleep(max(0, began + rows / RATE - time.monotonic()))
