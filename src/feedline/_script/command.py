"""Starts the script in a process group of its own, and prints what its hooks found."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from feedline.errors import PlanError, printable

SETTINGS = "FEEDLINE_CHECK"
"""The environment variable that tells the hooks where to answer, and the command's options."""
_KNOWN = (
    "It knows Keras's fit, the trainers of Lightning and transformers, and a PyTorch loop over a "
    "DataLoader. Elsewhere, call fl.check(train, model=model, loss=loss) before the loop."
)


def check_script(
    script: str, arguments: Sequence[str], as_json: bool, ignore: Sequence[str], time_budget: float
) -> int:
    """Returns 1 if the report has an error, and otherwise 0. Raises if there is no report."""
    if not os.path.exists(script):
        raise PlanError(f"feedline check finds no script {script!r}.")
    with tempfile.TemporaryDirectory(prefix="feedline-check-") as folder:
        settings = {"folder": folder, "ignore": list(ignore), "time_budget": time_budget}
        status = _run([sys.executable, "--", script, *arguments], json.dumps(settings), as_json)
        answer = Path(folder, "answer.json")
        found = json.loads(answer.read_text("utf-8")) if answer.exists() else None
    if found is None and status == 0:
        raise PlanError(f"{script} ended without training, so nothing was checked.\n  {_KNOWN}")
    if found is None:
        how = f"was ended by signal {-status}" if status < 0 else f"failed with status {status}"
        raise PlanError(f"{script} {how} before it began to train, so nothing was checked.")
    if "problem" in found:
        raise PlanError(found["problem"] + f"\n  {_KNOWN}" * found["is_unknown"])
    print(printable(f"Stopped before training, at {found['line']}."), file=sys.stderr)
    print(found["json" if as_json else "text"])
    return int(found["has_errors"])


def _environment(settings: str) -> dict[str, str]:
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(SETTINGS)}
    return environment | {
        SETTINGS: settings,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        # A process that is killed would lose what it has printed.
        "PYTHONUNBUFFERED": "1",
        # A compiled step would hide its operations, and take long to compile for nothing.
        "TORCHDYNAMO_DISABLE": "1",
    }


def _run(command: list[str], settings: str, as_json: bool) -> int:
    environment, standard_error = _environment(settings), 2
    script = subprocess.Popen(
        command, env=environment, stdout=standard_error if as_json else None, start_new_session=True
    )
    ending = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(one, lambda number, _: sys.exit(128 + number)) for one in ending]
    try:
        return script.wait()
    finally:
        with suppress(OSError):
            os.killpg(script.pid, signal.SIGKILL)
        script.wait()
        for one, handler in zip(ending, before, strict=True):
            signal.signal(one, handler)
