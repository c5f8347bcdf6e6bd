"""An environment's name, and the identifier that its namespaces, state and logs are named after."""

import hashlib
import os
import re
from dataclasses import dataclass
from typing import Self

from orca_core.errors import InvalidOption

_MAX_NAME_LENGTH = 255
_MAX_SLUG_LENGTH = 24
"""With it, an id and the suffix of a state schema fit in Postgres's 63 bytes."""
_NAMESPACE = re.compile(r"(orca_env_(?:[a-z0-9]+_)*[0-9a-f]{10})(?:__(.+))?", re.DOTALL)


@dataclass(frozen=True)
class Environment:
    name: str
    id: str
    """Only lower-case letters, digits and single underscores, which every catalog accepts."""

    @classmethod
    def from_name(cls, name: str) -> Self:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidOption(f"environment must be a printable, non-blank string, got {name!r}.")
        if len(name) > _MAX_NAME_LENGTH:
            raise InvalidOption(
                f"environment must have at most {_MAX_NAME_LENGTH} characters, got {len(name)}."
            )
        if parse_namespace(name) == (name, None):
            return cls(name, name)
        words = re.findall("[a-z0-9]+", name.lower()[:_MAX_SLUG_LENGTH])
        # The digest distinguishes names that differ only in case, punctuation or a long suffix.
        digest = hashlib.blake2b(name.encode(), digest_size=5).hexdigest()
        return cls(name, "_".join(["orca_env", *words, digest]))

    def to_physical(self, identifier: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the environment's counterpart of a production namespace or table identifier."""
        return (f"{self.id}__{identifier[0]}", *identifier[1:])


def resolve_environment(name: str | None) -> Environment | None:
    """None selects `$ORCA_ENVIRONMENT`. An empty name is production, for which None is returned."""
    name = os.environ.get("ORCA_ENVIRONMENT", "") if name is None else name
    return None if name == "" else Environment.from_name(name)


def parse_namespace(namespace: str) -> tuple[str | None, str | None]:
    """Splits a top-level namespace into its environment's id and its name in production.

    The id is None for a production namespace. The name is None for the namespace that registers
    the environment.
    """
    match = _NAMESPACE.fullmatch(namespace)
    return (match[1], match[2]) if match else (None, namespace)


def to_logical(identifier: tuple[str, ...]) -> tuple[str, ...]:
    """The inverse of `Environment.to_physical`."""
    return (parse_namespace(identifier[0])[1] or identifier[0], *identifier[1:])
