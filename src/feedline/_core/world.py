"""Finds out which of how many processes this one is. Frameworks are recognised, never imported."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from feedline.errors import PlanError

BUILD_LATER = (
    "Build the dataset in each process, after the processes have started: after "
    "init_process_group() or jax.distributed.initialize(), or in Lightning's train_dataloader()."
)
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish")
# Slurm numbers the steps of a batch script and of salloc's shell from here on.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class World:
    """This process's rank, and the number of ranks."""

    rank: int
    size: int
    told_by: str | None = field(default=None, compare=False)
    """None where the user gave the numbers."""

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}"


def found_world(step: str) -> World:
    """A running framework comes first: a launcher's variables may count machines, not ranks."""
    found = _of_torch() or _of_jax() or _of_torchrun(step) or tensorflow_world(step)
    found = found or _of_mpi(step) or _of_slurm(step)
    return found or World(0, 1, "finding no other process")


def require_same_world(world: World, step: str) -> None:
    """Refuses a rank that was looked up before the processes were started, or in their parent."""
    if world.told_by is not None and (now := found_world(step)) != world:
        raise PlanError(
            f"{step} was built as {world}, but this process is now {now}, so the ranks would "
            f"share some rows or miss others.\n  {BUILD_LATER}"
        )


def _of_torch() -> World | None:
    group = sys.modules.get("torch.distributed")
    if group is None or not (group.is_available() and group.is_initialized()):
        return None
    return World(group.get_rank(), group.get_world_size(), "torch.distributed")


def _of_jax() -> World | None:
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax is None or bridge is None:
        return None
    # Asking for the index starts JAX's backends, after which it can no longer be initialised.
    # On a TPU pod they find the other processes by themselves.
    if jax.distributed.is_initialized() or (
        bridge.backends_are_initialized() and jax.process_count() > 1
    ):
        return World(jax.process_index(), jax.process_count(), "jax.distributed")
    return None


def _of_torchrun(step: str) -> World | None:
    size = os.environ.get("WORLD_SIZE")
    if size == "1":
        return World(0, 1, "WORLD_SIZE")
    return _of_variables("RANK", "WORLD_SIZE", step) if size else None


def tensorflow_world(step: str) -> World | None:
    """The chief and the workers of `MultiWorkerMirroredStrategy`, in TensorFlow's order."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        jobs = ("chief", "master", "worker")
        ranks = [(job, index) for job in jobs for index in range(len(cluster.get(job, ())))]
        if len(ranks) < 2:
            return None
        if "ps" in cluster or task["type"] not in jobs:  # Such as an evaluator, which runs alone.
            return World(0, 1, "TF_CONFIG")
        return World(ranks.index((task["type"], int(task["index"]))), len(ranks), "TF_CONFIG")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PlanError(
            f"{step} cannot tell from TF_CONFIG which rank this is: it must be JSON with a cluster "
            "and a task that is in it.\n  Mend it, or pass rank= and world_size=."
        ) from None


def _of_mpi(step: str) -> World | None:
    """Before Slurm's, since `mpirun` uses `srun` to start one daemon on each machine."""
    prefixes = ["OMPI_COMM_WORLD", "MV2_COMM_WORLD"]
    # srun gives PMI's variables to a shell too. MPICH's and Intel's launcher adds one of its own.
    if "MPI_LOCALNRANKS" in os.environ or not _is_slurm_shell():
        prefixes.append("PMI")
    prefix = next((prefix for prefix in prefixes if f"{prefix}_SIZE" in os.environ), None)
    return None if prefix is None else _of_variables(f"{prefix}_RANK", f"{prefix}_SIZE", step)


def _of_slurm(step: str) -> World | None:
    names = os.environ.keys()
    if "SLURM_PROCID" not in names or _is_slurm_shell():
        return None
    # A batch script is told of all its job's tasks, but runs alone unless srun starts them.
    number = os.environ.get("SLURM_STEP_ID", "")
    if "SLURM_JOB_ID" in names and not (number.isdecimal() and int(number) < _SPECIAL_STEPS):
        return None
    size = next((name for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if name in names), None)
    return None if size is None else _of_variables("SLURM_PROCID", size, step)


def _is_slurm_shell() -> bool:
    """Whether this was started by hand in `srun --pty bash`, where no other task runs it.

    An `srun` within that shell inherits the terminal's variables, so the task's command decides.
    """
    variable = os.environ.get
    if variable("SLURM_PTY_PORT") is None or variable("SLURM_PROCID") != "0":
        return False
    try:
        command = Path(f"/proc/{variable('SLURM_TASK_PID')}/cmdline").read_bytes()
    except OSError:  # As in a container. A job is named after its first step's program.
        return variable("SLURM_STEP_ID") == "0" and variable("SLURM_JOB_NAME") in _SHELLS
    program, *arguments = os.fsdecode(command).rstrip("\0").split("\0")
    return Path(program).name.lstrip("-") in _SHELLS and all(a.startswith("-") for a in arguments)


def _of_variables(rank_name: str, size_name: str, step: str) -> World:
    rank, size = os.environ.get(rank_name), os.environ[size_name]
    if rank is None:
        raise PlanError(
            f"{step} found {size_name}={size}, but no {rank_name}, so it cannot tell which rank "
            f"this is.\n  {BUILD_LATER} Or pass rank= and world_size=."
        )
    if not (rank.strip().isdecimal() and size.strip().isdecimal() and int(rank) < int(size)):
        raise PlanError(
            f"{step} found {rank_name}={rank} and {size_name}={size}, but ranks are numbered from "
            "0 to one less than the world size.\n  Mend them, or pass rank= and world_size=."
        )
    return World(int(rank), int(size), f"{rank_name} and {size_name}")
