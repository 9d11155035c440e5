"""Checks on the places that a user names for jtrain to write to."""

import re

from jtrain.errors import UserError

# pathlib turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def require_local(value: str, what: str) -> None:
    """Refuses a URL, which would become a local folder such as `gs:`. `what` is the key, flag or variable."""
    if _URL.match(value):
        raise UserError(
            f"{what} is a URL ({value}), and jtrain writes only to folders of this machine. Give a local path, or "
            "mount the storage and give a path under the mount: gcsfuse for Google Cloud Storage, mountpoint-s3 for "
            "S3, `rclone mount` for most others, or drive.mount('/content/drive') in Colab."
        )
