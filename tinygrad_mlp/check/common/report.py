"""The outcome of a check, and how it looks in a terminal, in a notebook and in a failed assert."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from textwrap import fill, indent
from typing import Any, NamedTuple

from tinygrad_mlp.engine.sites import Site
from tinygrad_mlp.engine.trees import Path

_COLUMNS = ("shape", "relative error", "verdict")
_WIDTH = 88


@dataclass(frozen=True)
class Finding:
    """One mistake. `parameter` is the key or index of the parameter where it first shows.

    If its line was found, `before` is what stands at `file` and `line`, and `after` mends it.
    """

    parameter: Any
    kind: str
    message: str
    file: str | None = None
    line: int | None = None
    before: str = ""
    after: str = ""

    def mended(self) -> str:
        """The place, and the change as in a diff; or nothing."""
        if self.file is None or self.line is None:
            return ""
        changes = [
            indent(text, sign, bool) for sign, text in (("- ", self.before), ("+ ", self.after))
        ]
        return "\n".join([f"{Site(self.file, self.line)}:", *filter(None, changes)])


class Row(NamedTuple):
    """How one parameter fared. `error` is None where there was nothing to compare."""

    name: str
    shape: tuple[int, ...]
    error: float | None
    verdict: str

    def cells(self) -> tuple[str, ...]:
        error = "-" if self.error is None else f"{self.error:.1e}"
        return self.name, str(self.shape), error, self.verdict


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each parameter, the findings with the root cause first, and notes on the check.

    It is truthy when all is well. `method` says where the true gradient came from: "autodiff"
    or "finite differences" (or "inspection", if the loss had no finite value to differentiate).
    `patch` is a unified diff, if one was found. It makes every gradient right; but from
    `verify_engine` it mends only the first mistake. `heading` says what the rows are of.
    """

    rows: list[Row]
    findings: list[Finding]
    notes: list[str]
    method: str
    patch: str = ""
    heading: str = "parameter"

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        table = [(self.heading, *_COLUMNS), *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        paragraphs = [
            fill(f"{label}: {text}", _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            + indent(f"\n\n{change}" * bool(change), "    ")
            for label, text, change in self._remarks()
        ]
        return "\n\n".join([self._headline(), "\n".join(lines), *paragraphs])

    def __repr__(self) -> str:
        # One line with the root cause, because this is what pytest shows of a failed assert.
        if self.ok:
            return f"<{' '.join([self._headline(), *self.notes])}>"
        first = self.findings[0]
        return f"<{' '.join([f'{first.kind}:', first.message, *first.mended().split()])}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Iterable[str], style: str = "") -> str:
            opening = f'<{tag} style="text-align: left;{style}">'
            return "<tr>" + "".join(f"{opening}{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        header = line("th", (self.heading, *_COLUMNS))
        rows = [
            line("td", row.cells(), " color: #d33; font-weight: bold" * (row.verdict == "WRONG"))
            for row in self.rows
        ]
        remarks = [
            f"<p><b>{escape(label)}:</b> {escape(text)}</p>"
            + f"<pre>{escape(change)}</pre>" * bool(change)
            for label, text, change in self._remarks()
        ]
        return (
            f"<div><p><b>{self._headline()}</b></p>"
            f"<table>{header}{''.join(rows)}</table>{''.join(remarks)}</div>"
        )

    def _headline(self) -> str:
        if {finding.kind for finding in self.findings} == {"unchecked"}:
            return "The gradient could not be checked."
        return f"The gradient is {'right' if self.ok else 'wrong'} (checked by {self.method})."

    def _remarks(self) -> list[tuple[str, str, str]]:
        findings = [(finding.kind, finding.message, finding.mended()) for finding in self.findings]
        return findings + [("Note", note, "") for note in self.notes]


class Label(NamedTuple):
    """A parameter's `key` for programs, and its `name` for people."""

    key: Any
    name: str

    @classmethod
    def at(cls, path: Path, container: str) -> Label:
        """The label of the leaf at `path`: "w1" in a dict, "params[0]" in a list."""
        named = bool(path) and isinstance(path[0], str) and path[0].isprintable()
        head, rest = (path[0], path[1:]) if named else (container, path)
        key = path if len(path) > 1 else path[0] if path else 0
        return cls(key, head + "".join(f"[{part!r}]" for part in rest))


def listing(words: Iterable[str], most: int = 6) -> str:
    """The distinct words as English: "a", "a and b", "a, b and c"."""
    *others, last = dict.fromkeys(words)
    if len(others) >= most:
        others, last = others[: most - 1], f"{len(others) - most + 2} more"
    return f"{', '.join(others)} and {last}" if others else last


def are(names: Sequence[str], what: str) -> str:
    """A clause such as "w1 is wrong" or "w1 and b1 are wrong"."""
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'} {what}"
