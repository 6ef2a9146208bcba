"""A topology manager whose get and update are each locked, but not together, after a bug in Koordinator."""

import threading


class Manager:
    def __init__(self):
        self._lock = threading.Lock()
        self._options = {}

    def get(self, node):
        with self._lock:
            return dict(self._options.get(node, {}))

    def update(self, node, options):
        with self._lock:
            self._options[node] = options

    def set_option(self, node, name, value):
        options = self.get(node)
        options[name] = value
        self.update(node, options)


class FixedManager(Manager):
    def set_option(self, node, name, value):
        with self._lock:
            self._options[node] = {**self._options.get(node, {}), name: value}


def deliver(manager, node, **events):
    """Each event comes from an informer with a thread of its own."""
    threads = [threading.Thread(target=manager.set_option, args=(node, *event)) for event in events.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
