"""Checks on the places that a user names for jtrain to write to."""

import os
import re
from pathlib import Path

from jtrain.errors import UserError

# pathlib turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_ROOM_INSIDE_A_RUN = 400
"""Bytes. Orbax's names are long while it writes."""


def require_local(value: str, what: str) -> None:
    """Refuses a URL, which would become a local folder such as `gs:`. `what` is the key, flag or variable."""
    if _URL.match(value):
        raise UserError(
            f"{what} is a URL ({value}), and jtrain writes only to folders of this machine. Give a local path, or "
            "mount the storage and give a path under the mount: gcsfuse for Google Cloud Storage, mountpoint-s3 for "
            "S3, `rclone mount` for most others, or drive.mount('/content/drive') in Colab."
        )


def require_run_path(value: str) -> None:
    """Refuses a `training.output_dir` under which some of a run's files could not be written."""
    require_local(value, "training.output_dir")
    try:
        path = Path(value).expanduser().absolute()
    except RuntimeError:
        raise UserError(f"training.output_dir starts with the home of an unknown user. Write ./{value}.") from None
    longest, longest_name = os.pathconf("/", "PC_PATH_MAX") - _ROOM_INSIDE_A_RUN, 255
    if len(os.fsencode(path)) > longest or any(len(os.fsencode(part)) > longest_name for part in path.parts):
        raise UserError(
            f"training.output_dir is too long. Choose a path of at most {longest} bytes, and names of {longest_name}."
        )
