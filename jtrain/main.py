"""`python -m jtrain.main`, and the `jtrain` script."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence

from jtrain import cli, messages
from jtrain.errors import TrainingError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return cli.run(sys.argv[1:] if argv is None else argv)
    except (UserError, TrainingError) as error:
        messages.error(str(error))
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        # Not `return`: Python would wait for a checkpoint that is being written, and the user has asked twice.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141


if __name__ == "__main__":
    sys.exit(main())
