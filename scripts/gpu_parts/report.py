"""The results of `gpu_check.py` as Markdown, for a bug report."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

Report = dict[str, dict[str, Any]]
"""Each part's results, by label."""


def document(report: Report, arguments: Sequence[str], versions: dict[str, str | None]) -> str:
    command = shlex.join(["python", "scripts/gpu_check.py", *arguments])
    packages = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    sections = [section(part, results) for part, results in report.items()]
    return "\n".join([f"## jtrain GPU check\n\n`{command}`\n\n{summary(report)}\n\nPackages: {packages}.\n", *sections])


def summary(report: Report) -> str:
    sentences = []
    for status in ("failed", "passed", "skipped"):
        if parts := [part for part, results in report.items() if results["status"] == status]:
            sentences.append(f"**{status.capitalize()}:** {', '.join(parts)}.")
    return " ".join(sentences)


def section(part: str, results: dict[str, Any]) -> str:
    blocks = [f"### {part}: {results['status']} in {results['seconds']:.0f} s"]
    rest = {label: value for label, value in results.items() if label not in ("status", "seconds")}
    if single := [(label, value) for label, value in rest.items() if not isinstance(value, list)]:
        blocks.append(_table(["Result", "Value"], single))
    for label, value in rest.items():
        if isinstance(value, list) and value:
            is_table = isinstance(value[0], dict)
            body = _table(list(value[0]), [row.values() for row in value]) if is_table else _fenced(value)
            blocks.append(f"{label}:\n\n{body}")
    return "\n\n".join(blocks) + "\n"


def _fenced(lines: Sequence[str]) -> str:
    return "\n".join(["````", *lines, "````"])


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    text = "unknown" if value is None else " ".join(str(value).split())
    return text.replace("|", "\\|").replace("<", "\\<")  # kernels' names are C++ templates
