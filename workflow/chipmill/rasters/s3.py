"""`s3://` links as http(s) URLs: signed where credentials are configured, else anonymous."""

from __future__ import annotations

import os
import threading
from functools import lru_cache
from typing import Any

from chipmill.errors import ReadError, require
from chipmill.model.scene import File
from chipmill.rasters import redact

_SIGNATURE_SECONDS = 12 * 3600
_lock = threading.Lock()


def signed_url(file: File) -> str:
    """Return a URL that fetches the object. Signing sends no request to S3."""
    errors = require("botocore.exceptions", "s3")
    require("botocore.session", "s3")
    bucket, _, key = file.location.removeprefix("s3://").partition("/")
    request = {"Bucket": bucket, "Key": key}
    if os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester":
        request["RequestPayer"] = "requester"
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    try:
        with _lock, redact.hidden_from_logs(file.location):
            return _client(settings).generate_presigned_url(
                "get_object", Params=request, ExpiresIn=_SIGNATURE_SECONDS
            )
    except (errors.BotoCoreError, errors.ClientError, ValueError) as error:
        reason = redact.scrub(" ".join(str(error).split()), file.location).rstrip(".")
    raise ReadError(f"{file}: cannot be read: {reason}. Check the link and your AWS settings.")


@lru_cache(maxsize=4)
def _client(_settings: tuple[tuple[str, str], ...]) -> Any:
    import botocore.session
    from botocore.config import Config

    session = botocore.session.Session()
    # Off AWS, asking for an instance's role sends requests to an address that nobody named.
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.set_config_variable("defaults_mode", "legacy")
        session.get_component("credential_provider").remove("iam-role")
    anonymous = os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON", "1")
    signed = not anonymous and session.get_credentials() is not None
    return session.create_client(
        "s3",
        region_name=os.environ.get("AWS_REGION") or None,
        config=Config(signature_version="s3v4" if signed else botocore.UNSIGNED),
    )
