"""Polls sources as the service does, and restarts it before each poll."""

import collections
import json

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.sources import reader


class Host:
    def __init__(self, root, *enabled, **settings):
        self.settings = SourceSettings(enabled, root, 60, root / "ras.db", **settings)
        self.cursors, self.now = {}, 0
        assert self.poll() == {}

    @property
    def conditions(self):
        return {each.code: each.failing for each in self.result.conditions}

    def poll(self, seconds=10, rebooted=False):
        self.now += seconds
        sources = reader.linux_sources(self.settings)
        fresh = reader.Reader(sources, self.cursors, rebooted=rebooted, timeout=60)
        self.result = result = fresh.read(self.now)
        self.cursors = json.loads(json.dumps(result.cursors))
        self.blind, self.faults = result.blind, "\n".join(result.faults)
        counts = collections.Counter()
        for e in result.errors:
            counts[f"{e.component} {e.severity} {e.part}".strip()] += e.count
        return dict(counts)
