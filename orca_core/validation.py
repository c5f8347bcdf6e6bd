"""Validation of the arguments that several public functions share."""

import difflib
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

from orca_core.errors import InvalidOption


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that suggests the closest known name, if any."""
    by_lowercase = {candidate.lower(): candidate for candidate in known_names}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f' Did you mean "{by_lowercase[matches[0]]}"?' if matches else ""


def validate_option_names(names: Iterable[str], options_type: type) -> None:
    """`options_type` is the `TypedDict` of a function's keyword arguments."""
    for name in names:
        if name not in options_type.__annotations__:
            suggestion = suggest_name(name, options_type.__annotations__)
            raise InvalidOption(f'There is no option "{name}".{suggestion}')


def validate_snapshot_id(parameter: str, value: Any) -> int:
    """Accepts NumPy's and Arrow's integers. A float may have lost the id's last digits."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise InvalidOption(f"{parameter}= must be an integer, got a {type(value).__name__}.")


def validate_string_list(parameter: str, values: Sequence[str]) -> list[str]:
    """Returns `values` as a list. A single string would otherwise be split into characters."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    items = list(values) if is_list else [values]
    for item in items:
        if not isinstance(item, str) or not item:
            raise InvalidOption(f"{parameter}= must be a list of non-empty strings, got {item!r}.")
    return cast(list[str], items)
