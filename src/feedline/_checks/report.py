# MOVED
from feedline._checks.check import CODES  # noqa: F401
from feedline._checks.findings import Finding, Report  # noqa: F401
