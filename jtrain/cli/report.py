"""Write one self-contained HTML page about one or more runs."""

import argparse
from pathlib import Path
from typing import Any

from jtrain.cli.overrides import require_only
from jtrain.errors import UserError
from jtrain.files import require_local, write_text
from jtrain.messages import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", type=Path)
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    require_only(overrides, (), "report")
    require_local(str(arguments.output or ""), "--output")

    from jtrain.tracking.history import History
    from jtrain.tracking.report import MARK, render

    page = render([History(folder.expanduser()) for folder in arguments.run_dirs])
    output = (arguments.output or arguments.run_dirs[0] / "report.html").expanduser()
    try:
        if output.is_file() and output.stat().st_size and MARK.encode() not in output.read_bytes():
            raise UserError(f"{output} exists, and is not an earlier report. Choose another --output.")
        if output.exists() and not output.is_file():  # such as /dev/stdout
            output.write_text(page, encoding="utf-8", errors="backslashreplace")
        else:
            write_text(output.resolve(), page)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    print(printable(f"The report is in {output}"))
    return 0
