"""The Python types that an op declares for an input."""

import annotationlib
import inspect
import typing
from typing import Any

import dagster as dg

from orca_dagster._compat.definitions import get_source_function


def get_input_types(context: dg.InputContext) -> list[Any]:
    """Returns the parameter's annotation and the `DagsterType`'s Python type, unless `Any`."""
    # A context that was built by hand may have neither.
    op, dagster_type = context._op_def, context._dagster_type
    candidates = [_get_parameter_annotation(op, context.name) if op else None, dagster_type]
    python_types = (
        candidate.typing_type if isinstance(candidate, dg.DagsterType) else candidate
        for candidate in candidates
    )
    return [python_type for python_type in python_types if python_type not in (None, Any, object)]


def _get_parameter_annotation(op: dg.OpDefinition, name: str) -> Any:
    function = inspect.unwrap(get_source_function(op))
    try:
        hints = typing.get_type_hints(function, format=annotationlib.Format.FORWARDREF)
    except TypeError:
        return None
    return None if isinstance(hints.get(name), annotationlib.ForwardRef) else hints.get(name)
