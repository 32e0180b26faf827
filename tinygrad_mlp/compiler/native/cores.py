"""How many cores this process may keep busy."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MOST_CORES = 8  # products large enough to want more go to BLAS
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # joblib sets these in its workers
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    settings = [os.environ.get(name, "") for name in _THREAD_LIMITS]
    limits = [int(setting) or allowed for setting in settings if setting.isdecimal()]
    return min(allowed, MOST_CORES, *limits, *_cpu_quotas())


def _cpu_quotas() -> Iterator[int]:
    """The limits on CPU time that Linux's control groups set, rounded up to whole cores.

    A container sees all the host's cores, but is paused whenever it has spent its quota.
    """
    version_2 = [_read(group / "cpu.max") for group in _groups("")]
    version_1 = [
        f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        for group in _groups("cpu")
    ]
    for limit in version_2 + version_1:
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal():  # no limit is "max" or -1
            yield math.ceil(int(quota) / int(period))


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those around it, whose limits all apply."""
    own = PurePosixPath()
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
    return [_CGROUPS / controller / group for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
