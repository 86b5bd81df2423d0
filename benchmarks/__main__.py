"""Runs the workloads whose module or name contains one of the arguments, or all of them.

Each module in benchmarks/workloads lists its `WORKLOADS`. One that measures something other than
a rate has a function `report()` that returns a table.
"""

import importlib
import pkgutil
import sys

from benchmarks import harness, workloads


def main(wanted: list[str]) -> None:
    def chosen(name: str) -> bool:
        return not wanted or any(part in name for part in wanted)

    tables = 0
    for found in pkgutil.iter_modules(workloads.__path__):
        module = importlib.import_module(f"{workloads.__name__}.{found.name}")
        for workload in getattr(module, "WORKLOADS", ()):
            if chosen(f"{found.name} {workload.name}"):
                print(harness.table(workload, harness.measure(workload)), end="\n\n", flush=True)
                tables += 1
        if hasattr(module, "report") and chosen(found.name):
            print(module.report(), end="\n\n", flush=True)
            tables += 1
    if not tables:
        sys.exit(f"No workload matches {' or '.join(wanted)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
