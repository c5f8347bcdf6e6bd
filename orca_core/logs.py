"""The log of an attempt, and its location."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from orca_core.redaction import redact_secrets

_GATHER_DIRECTORY = "_run"
_MAX_NAME_LENGTH = 120


@dataclass(frozen=True)
class AttemptLogger:
    """A failure to log never fails the step, whose commit may have succeeded."""

    tag: str
    path: str
    print_line: Callable[[str], None]

    def log_message(self, message: str) -> None:
        self._print_redacted(f"[{self.tag}] {message}")
        self.log_to_file(message)

    def log_to_file(self, message: str) -> None:
        if not self.path:
            return
        path = Path(self.path)
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{timestamp} {redact_secrets(str(message))}\n")
        except OSError as error:
            self._print_redacted(f"Could not write to the log {path}: {error}")

    def _print_redacted(self, line: str) -> None:
        with suppress(OSError):
            self.print_line(redact_secrets(line))


def attempt_log(
    pipeline: str,
    run: int,
    step: str,
    partition: str,
    attempt: int,
    root: str | os.PathLike[str] | None = None,
) -> str:
    """Returns the path of an attempt's log file under `root`, or else under `$ORCA_LOGS`.

    Returns an empty string if neither is set.
    """
    root = root or os.environ.get("ORCA_LOGS")
    if not root:
        return ""
    key = _to_directory_name(partition) if partition else _GATHER_DIRECTORY
    return str(
        Path(
            root,
            _to_directory_name(pipeline),
            str(run),
            _to_directory_name(step),
            key,
            f"{attempt}.log",
        )
    )


def _to_directory_name(name: str) -> str:
    """Returns a distinct name for each string, which is safe against path traversal."""
    encoded = quote(name, safe="") or "%"
    if encoded in (".", "..", _GATHER_DIRECTORY):
        return f"%{ord(encoded[0]):X}{encoded[1:]}"
    if len(encoded) > _MAX_NAME_LENGTH:
        return f"{encoded[:_MAX_NAME_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return encoded
