"""Durable state outside Orca: the jobs' sources, and the events that the audit relies on."""

import json
from dataclasses import dataclass
from pathlib import Path

ROWS_PER_PAGE = 2


@dataclass(frozen=True)
class Journal:
    """An append-only file for each topic. It has no lock that a stopped process could hold."""

    directory: Path

    def append_event(self, topic, **fields):
        with (self.directory / topic).open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(fields)}".encode())

    def read_events(self, topic, **filters):
        """Returns the events that have the values in `filters`, oldest first."""
        path = self.directory / topic
        lines = path.read_text().splitlines() if path.exists() else []
        # SIGKILL can truncate a write.
        events = [json.loads(line) for line in lines if line.endswith("}")]
        return [event for event in events if filters.items() <= event.items()]


@dataclass(frozen=True)
class Source:
    """A growing sequence of row ids from 0, with the offset that its consumer has acknowledged."""

    journal: Journal
    name: str

    def produce_page(self):
        self.journal.append_event(f"{self.name}.pages")

    def get_end_offset(self):
        return ROWS_PER_PAGE * len(self.journal.read_events(f"{self.name}.pages"))

    def acknowledge_offset(self, offset):
        """From now on, the table has the only copy of the ids below `offset`."""
        self.journal.append_event(f"{self.name}.offsets", offset=offset)

    def get_acknowledged_offset(self):
        events = self.journal.read_events(f"{self.name}.offsets")
        return max((event["offset"] for event in events), default=0)
