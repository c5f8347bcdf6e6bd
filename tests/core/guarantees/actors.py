"""Threads that run one at a time, from failpoint to failpoint, under a test's control."""

import threading
from queue import SimpleQueue

from tests.support.steps import InjectedError

END = "end"


class Actor(threading.Thread):
    """Runs `target`, and pauses at each failpoint. Never resuming it simulates a killed process."""

    def __init__(self, target):
        super().__init__(daemon=True)
        self.point = self.dataset = self.error = None
        self._function = target
        self._commands, self._reached_points = SimpleQueue(), SimpleQueue()

    def run_to_next_point(self, crash=False):
        """Runs to the next failpoint or, with `crash`, raises `InjectedError` at this one."""
        if self.point is None:
            self.start()
        else:
            self._commands.put(crash)
        self.point = self._reached_points.get(timeout=120)

    def crash_until_end(self):
        while self.point != END:
            self.run_to_next_point(crash=True)

    def run(self):
        try:
            self._function()
        except Exception as error:
            self.error = error
        self._reached_points.put(END)

    @staticmethod
    def pause_at(point, ctx=None, dataset=None):
        """The hook for `testing.watch`."""
        if isinstance(actor := threading.current_thread(), Actor):
            actor.dataset = dataset
            actor._reached_points.put(point)
            if actor._commands.get():
                raise InjectedError
