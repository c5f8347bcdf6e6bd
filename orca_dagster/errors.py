"""Translates Orca's errors for Dagster's retry policies."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg

from orca_core.errors import OrcaError


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raises a non-retryable error as a `Failure` that is still an instance of its own class."""
    try:
        yield
    except OrcaError as error:
        if error.retryable or isinstance(error, dg.Failure):
            raise
        error_class: type = type(error)
        failure = _derive_failure_class(error_class)(str(error))
        failure.allow_retries = False
        raise failure.with_traceback(error.__traceback__) from error.__cause__


@functools.cache
def _derive_failure_class(error_class: type) -> Any:
    namespace = {"__module__": error_class.__module__}
    return type(error_class.__name__, (error_class, dg.Failure), namespace)
