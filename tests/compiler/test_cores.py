"""The number of cores, on made-up machines."""

import os

import pytest

from tinygrad_mlp.compiler.native import cores


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


# What /proc/self/cgroup says, the files under /sys/fs/cgroup, and how many of 6 cores to use.
MACHINES = {
    "no control groups": (None, {}, 6),
    "no limit": ("0::/", {"cpu.max": "max 100000"}, 6),
    "two cores": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "a part of a core": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "two and a half, by another period": ("0::/", {"cpu.max": "125000 50000"}, 3),
    "more than there are": ("0::/", {"cpu.max": "6400000 100000"}, 6),
    "an empty file": ("0::/", {"cpu.max": ""}, 6),
    "no /proc": (None, {"cpu.max": "200000 100000"}, 2),
    "a tighter inner group": ("0::/a/b", {"a/cpu.max": "4 1", "a/b/cpu.max": "3 1"}, 3),
    "a tighter outer group": ("0::/a/b", {"a/cpu.max": "2 1", "a/b/cpu.max": "5 1"}, 2),
    "another group's limit": ("0::/a", {"a/cpu.max": "max 1", "b/cpu.max": "1 1"}, 6),
    "version 1, no limit": ("1:cpu:/", version_1("cpu", -1), 6),
    "version 1, in Docker": ("4:cpu,cpuacct:/docker/f00d", version_1("cpu", 150000), 2),
    "version 1, nested": (
        "4:cpu,cpuacct:/a/b\n3:cpuset:/c\n0::/c",
        version_1("cpu/a", 300000) | version_1("cpu/a/b", -1) | version_1("cpu/c", 100000),
        3,
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    return tmp_path


@pytest.mark.parametrize("name", MACHINES)
def test_the_count_follows_the_cpu_quota(name, machine):
    memberships, files, expected = MACHINES[name]
    for path, content in (files | {"memberships": memberships}).items():
        if content is not None:
            (machine / path).parent.mkdir(parents=True, exist_ok=True)
            (machine / path).write_text(f"{content}\n")
    assert cores.usable_cores() == expected


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
@pytest.mark.parametrize(("setting", "expected"), [("2", 2), ("5", 4), ("0", 4), ("many", 4)])
def test_the_tightest_limit_wins(variable, setting, expected, machine, monkeypatch):
    (machine / "cpu.max").write_text("400000 100000\n")
    monkeypatch.setenv(variable, setting)
    assert cores.usable_cores() == expected
