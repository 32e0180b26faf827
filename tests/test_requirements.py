"""What pip is asked for on each platform."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
RELEASES = ["0.43.0", "0.44.0", "0.45.1", "0.46.0", "0.50.0"]


def llvmlites_allowed(system, machine, python):
    environment = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    requirements = map(Requirement, PROJECT["project"]["optional-dependencies"]["fast"])
    return [
        release
        for requirement in requirements
        if requirement.marker.evaluate(environment)
        for release in requirement.specifier.filter(RELEASES)
    ]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
def test_an_intel_mac_is_offered_only_an_llvmlite_that_has_a_wheel(python):
    with_wheels = ["0.44.0", "0.45.1"] if python in ("3.11", "3.12", "3.13") else []
    assert llvmlites_allowed("darwin", "x86_64", python) == with_wheels
    for other in [("darwin", "arm64"), ("linux", "x86_64"), ("win32", "AMD64")]:
        assert llvmlites_allowed(*other, python) == RELEASES[1:]
