"""A scheduler plugin whose workers share one map, after a crash in Volcano."""

import threading
from concurrent.futures import ThreadPoolExecutor

FILTERS = ("ports", "affinity", "volumes")


class Plugin:
    def __init__(self):
        self.skipped = {}  # pod name -> the filters that do not apply to it

    def prepare(self, pod):
        self.skipped[pod] = {"ports", "affinity"}

    def filters_for(self, pod):
        return [name for name in FILTERS if name not in self.skipped[pod]]

    def pods_seen(self):
        return sorted(self.skipped)


class LockedPlugin(Plugin):
    def __init__(self):
        super().__init__()
        self._lock = threading.Lock()

    def prepare(self, pod):
        with self._lock:
            super().prepare(pod)

    def pods_seen(self):
        with self._lock:
            return super().pods_seen()


def schedule_all(plugin, pods):
    def schedule(pod):
        plugin.prepare(pod)
        assert pod in plugin.pods_seen()
        return plugin.filters_for(pod)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(schedule, pods))
