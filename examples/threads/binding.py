"""A scheduler that binds each pod on a thread of its own, once the pod is permitted."""

import threading


class BrokenScheduler:
    """stop() forgets the threads that still wait for a permit."""

    def __init__(self):
        self.bound = []
        self._changed = threading.Condition()
        self._permitted = set()
        self._stopping = False
        self._binders = []

    def schedule(self, pod):
        binder = threading.Thread(target=self._bind, args=(pod,), name=f"bind-{pod}")
        self._binders.append(binder)
        binder.start()

    def permit(self, pod):
        with self._changed:
            self._permitted.add(pod)
            self._changed.notify_all()

    def _bind(self, pod):
        with self._changed:
            self._changed.wait_for(lambda: pod in self._permitted or self._stopping)
            if pod in self._permitted:
                self.bound.append(pod)

    def stop(self):
        pass


class FixedScheduler(BrokenScheduler):
    def stop(self):
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for binder in self._binders:
            binder.join()
