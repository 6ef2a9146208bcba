"""A scheduler that tries pods by priority, and puts back those that do not fit yet."""

import itertools
import queue
from dataclasses import dataclass


@dataclass
class Pod:
    name: str
    priority: int
    cpus: int
    attempts: int = 0


class BrokenScheduler:
    """A pod that does not fit returns at its old rank, ahead of every smaller pod that would fit."""

    def __init__(self, free_cpus):
        self.free_cpus = free_cpus
        self.bound = []
        self._pending = queue.PriorityQueue()
        self._sequence = itertools.count()

    def rank(self, pod):
        return -pod.priority

    def submit(self, pod):
        self._pending.put((self.rank(pod), next(self._sequence), pod))

    def run(self, cycles):
        for _ in range(cycles):
            *_, pod = self._pending.get_nowait()
            pod.attempts += 1
            if pod.cpus <= self.free_cpus:
                self.free_cpus -= pod.cpus
                self.bound.append(pod.name)
            else:
                self.submit(pod)


class FixedScheduler(BrokenScheduler):
    def rank(self, pod):
        return pod.attempts, -pod.priority
