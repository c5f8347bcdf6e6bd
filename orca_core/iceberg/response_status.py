"""The HTTP status and `Retry-After` header behind the errors of REST and AWS catalog clients."""

import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

# AWS answers these with status 400.
_STATUS_BY_AWS_CODE = {
    "AccessDeniedException": HTTPStatus.FORBIDDEN,
    "ThrottlingException": HTTPStatus.TOO_MANY_REQUESTS,
    "ProvisionedThroughputExceededException": HTTPStatus.TOO_MANY_REQUESTS,
    "OperationTimeoutException": HTTPStatus.GATEWAY_TIMEOUT,
    "InternalServiceException": HTTPStatus.INTERNAL_SERVER_ERROR,
}


def get_status(error: BaseException) -> int | None:
    """Returns None unless a response caused `error`."""
    response = _get_response(error)
    if not isinstance(response, Mapping):
        return getattr(response, "status_code", None)
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return _STATUS_BY_AWS_CODE.get(response.get("Error", {}).get("Code"), status)


def is_throttled(error: BaseException) -> bool:
    """Returns whether the server didn't process the request, and accepts it again later."""
    return get_status(error) in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.REQUEST_TIMEOUT)


def is_rejected(error: BaseException) -> bool:
    """Returns whether the server didn't apply the request, and wouldn't apply a retry either."""
    status = get_status(error) or 0
    return status == HTTPStatus.NOT_IMPLEMENTED or (400 <= status < 500 and not is_throttled(error))


def is_aws_connection_error(error: BaseException) -> bool:
    """botocore is optional, and its network errors aren't `OSError`s."""
    botocore = sys.modules.get("botocore.exceptions")
    return botocore is not None and isinstance(
        error, (botocore.ConnectionError, botocore.HTTPClientError)
    )


def get_retry_after_seconds(error: BaseException) -> float:
    """Returns 0 without a valid `Retry-After` header, which is a duration or a date."""
    text = getattr(_get_response(error), "headers", {}).get("Retry-After", "")
    with suppress(ValueError):
        return max(0, seconds) if math.isfinite(seconds := float(text)) else 0
    with suppress(ValueError, TypeError):
        return max(0, (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds())
    return 0


def _get_response(error: BaseException) -> Any:
    # A `requests` response with an error status is falsy.
    responses = (getattr(source, "response", None) for source in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)
