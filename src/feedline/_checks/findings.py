"""The report that `fl.check` gives back, and the wording that its findings share."""

import html
import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from feedline.errors import printable

Severity = Literal["error", "warning"]
JSON_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """One mistake. An error is certainly wrong; a warning might be meant."""

    code: str
    """The kind of mistake, such as "split-leak". `ignore=` takes these."""
    severity: Severity
    """Either "error" or "warning"."""
    message: str
    """What was found, with the step and the numbers."""
    fix: str
    """What to try."""

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}] {self.message}\n  {self.fix}"


@dataclass(frozen=True, repr=False)
class Report:
    """The findings, root causes first, and how far the search for them went."""

    findings: list[Finding]
    """Errors first, then warnings."""
    proved: list[str]
    """What was settled exactly, from the plan or from all of the data."""
    sampled: list[str]
    """What was judged on part of the data."""
    not_checked: list[str]
    """What could not be judged, and why."""
    _caveat: str = field(default="", kw_only=True, compare=False)
    """What the headline has to admit, such as "read no row of train"."""

    @property
    def errors(self) -> list[Finding]:
        """The findings that are certainly wrong."""
        return [finding for finding in self.findings if finding.severity == "error"]

    def to_json(self) -> str:
        """The report as versioned JSON text."""
        public = {key: value for key, value in asdict(self).items() if not key.startswith("_")}
        return json.dumps({"version": JSON_VERSION, **public}, indent=2)

    def _headline(self) -> str:
        counts = {"error": len(self.errors), "warning": len(self.findings) - len(self.errors)}
        found = [f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n]
        if self._caveat and not self.errors:
            return f"fl.check {self._caveat}, and found {(found or ['no mistake'])[0]}."
        return f"fl.check found {' and '.join(found) or 'nothing wrong'}."

    def _coverage(self) -> list[tuple[str, list[str]]]:
        lists = {"Proved": self.proved, "Sampled": self.sampled, "Not checked": self.not_checked}
        return [(title, lines) for title, lines in lists.items() if lines]

    def __repr__(self) -> str:
        coverage = ["\n  ".join([f"{title}:", *lines]) for title, lines in self._coverage()]
        return "\n\n".join(
            [self._headline(), *map(str, self.findings), "\n".join(coverage)]
        ).strip()

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{self._headline()}</b></p>"]
        for finding in self.findings:
            colour = "#d33" if finding.severity == "error" else "#d90"
            parts.append(
                f'<div style="border-left:4px solid {colour};padding-left:.6em;margin:.6em 0;'
                f'white-space:pre-wrap;text-align:left"><b>{finding.severity}</b> '
                f"<code>{finding.code}</code>\n{html.escape(finding.message)}\n"
                f"<i>{html.escape(finding.fix)}</i></div>"
            )
        for title, lines in self._coverage():
            items = "".join(f"<li>{html.escape(line)}</li>" for line in lines)
            parts.append(f"<details><summary>{title}</summary><ul>{items}</ul></details>")
        return "".join(parts)


class ReportBuilder:
    """Collects the findings, and the lines that say what was proved, sampled or not checked."""

    def __init__(self, ignored: frozenset[str] = frozenset()) -> None:
        self.ignored = ignored
        self.findings: list[Finding] = []
        self.proved: list[str] = []
        self.sampled: list[str] = []
        self.not_checked = [f"{code}: ignored, as asked." for code in sorted(ignored)]

    def add(self, code: str, is_certain: bool, message: str, fix: str) -> None:
        """An error if it is certain, and otherwise a warning."""
        message, fix = printable(message), printable(fix)
        finding = Finding(code, "error" if is_certain else "warning", message, fix)
        if finding not in self.findings:
            self.findings.append(finding)

    def warn(self, code: str, message: str, fix: str) -> None:
        self.add(code, False, message, fix)

    def has(self, *codes: str) -> bool:
        """Ignored findings count too: their echoes are no more welcome than they are."""
        return any(finding.code in codes for finding in self.findings)

    def cover(self, is_whole: bool, line: str) -> None:
        """Notes a check that passed: a proof if it saw everything, and otherwise a sample."""
        (self.proved if is_whole else self.sampled).append(line)

    def build(self, codes: tuple[str, ...], caveat: str = "") -> Report:
        """Findings of one severity come in the order of `codes`."""
        kept = [finding for finding in self.findings if finding.code not in self.ignored]
        kept.sort(key=lambda finding: (finding.severity != "error", codes.index(finding.code)))
        lists = (self.proved, self.sampled, self.not_checked)
        coverage = (list(dict.fromkeys(map(printable, lines))) for lines in lists)
        return Report(kept, *coverage, _caveat=caveat)


def share(part: float, whole: float) -> str:
    """Never rounded to nothing or to all."""
    fraction = part / whole
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"
