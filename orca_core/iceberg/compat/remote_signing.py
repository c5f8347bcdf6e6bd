"""A FileIO whose S3 requests a REST catalog signs."""

from functools import cache, cached_property, partial
from http import HTTPStatus
from typing import Any, override

from pyiceberg.exceptions import SignError
from pyiceberg.io import S3_ANONYMOUS, S3_SIGNER, S3_SIGNER_ENDPOINT, S3_SIGNER_URI
from pyiceberg.io.fsspec import SCHEME_TO_FS, FsspecFileIO, S3V4RestSigner
from pyiceberg.typedef import Properties

from orca_core.errors import InvalidOption
from orca_core.iceberg.compat.rest_timeouts import parse_timeouts
from orca_core.iceberg.response_status import get_status


class SigningFileIO(FsspecFileIO):
    def __init__(self, properties: Properties) -> None:
        # PyIceberg knows only the earlier names of these properties.
        renamed = {
            name: properties[key]
            for name in (S3_SIGNER_URI, S3_SIGNER_ENDPOINT)
            if (key := name.removeprefix("s3.")) in properties
        }
        super().__init__({**properties, **renamed, S3_SIGNER: S3V4RestSigner.__name__})

    @override
    def _get_fs(self, scheme: str, hostname: str | None = None) -> Any:
        return self._s3_filesystem if scheme.startswith("s3") else super()._get_fs(scheme, hostname)

    @cached_property
    def _s3_filesystem(self) -> Any:
        filesystem_class = _define_filesystem_class()
        unsigned = SCHEME_TO_FS["s3"]({**self.properties, S3_SIGNER: "", S3_ANONYMOUS: "true"})
        # fsspec would share one instance between tables, and each has its own signer.
        filesystem = filesystem_class(**unsigned.storage_options, skip_instance_cache=True)
        filesystem.signer = _Signer(self.properties)
        return filesystem


@cache
def _define_filesystem_class() -> Any:
    try:
        from s3fs import S3FileSystem
    except ImportError as error:
        raise InvalidOption(f"Remote signing: {error}. Install orca-lake[s3].") from error

    class SigningS3FileSystem(S3FileSystem):  # type: ignore[misc]
        async def get_s3(self, bucket: str | None = None) -> Any:
            # s3fs replaces its client, and thereby drops a signer that was registered only once.
            client = await super().get_s3(bucket)
            client.meta.events.register_last("before-sign.s3", self.signer, unique_id=__name__)
            return client

        async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
            # s3fs tests whether a missing file is a directory, and some catalogs sign no listing.
            if method == "list_objects_v2" and options.get("MaxKeys") == 1:
                return {}
            return await super()._call_s3(method, *arguments, **options)

    return SigningS3FileSystem


class _Signer(S3V4RestSigner):
    """Adds timeouts, and raises an `OSError` like any other failure of a file store."""

    def __init__(self, properties: Properties) -> None:
        super().__init__(properties)
        session = self._session
        vars(session)["request"] = partial(session.request, timeout=parse_timeouts(properties))

    @override
    def __call__(self, request: Any, **arguments: Any) -> None:
        try:
            super().__call__(request, **arguments)
        except SignError as error:
            status = get_status(error)
            message = f"the catalog answered {status} to the signing of {request.url}"
            if "list-type=" in request.url:
                message += ". It must sign a listing for this, or else vend credentials"
            raise (PermissionError if status == HTTPStatus.FORBIDDEN else OSError)(
                message
            ) from None
