"""What the environment says of S3, for scenes and for stores alike."""

from __future__ import annotations

import os
from typing import Any

_YES = ("YES", "TRUE", "ON", "1")


def endpoint() -> str | None:
    """Return the address in GDAL's variable, which goes before botocore's."""
    if (address := os.environ.get("AWS_S3_ENDPOINT")) and "://" not in address:
        secure = os.environ.get("AWS_HTTPS", "YES").upper() in _YES
        return f"http{'s' * secure}://{address}"
    return address or None


def stays_anonymous() -> bool:
    return os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in _YES


def requester_pays() -> bool:
    return os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"


def confined(session: Any) -> Any:
    """Off AWS, asking for an instance's role would send requests to an address nobody named."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.set_config_variable("defaults_mode", "legacy")
        session.get_component("credential_provider").remove("iam-role")
    return session
