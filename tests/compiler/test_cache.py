"""Compiled code is shared among programs and processes, and no result depends on that."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native_targets import RUNNABLE

import tinygrad_mlp as tg
from tinygrad_mlp.compiler import executable
from tinygrad_mlp.compiler.executable import compile_function
from tinygrad_mlp.compiler.native import backend, cache, library

X = np.linspace(-1, 1, 35).reshape(7, 5)
posix = pytest.mark.skipif(os.name != "posix", reason="needs permission bits")


def layer(x):
    return [np.tanh(x @ X.T + X[:, 0]).sum(0)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.SETTING, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """Runs a function as a new process would, and says which stages of compiling that took."""
    stages = set()

    def note(module, name, stage):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: stages.add(stage) or original(*args))

    note(backend, "Assembly", "planning")
    note(library, "compile_ir", "llvm")

    def run(fn=layer, target=None):
        stages.clear()
        executable._compile.cache_clear()
        library._by_key.clear()
        library._by_kernel.clear()
        np.testing.assert_allclose(compile_function(fn, [X], "native", target)(X), fn(X), 1e-12)
        return stages

    return run


ALL = {"planning", "llvm"}


def test_a_warm_cache_spares_planning_and_llvm(folder, work):
    assert work() == ALL
    assert work() == set()


def test_a_program_with_a_step_for_numpy_is_planned_again_but_not_compiled(folder, work):
    def with_op(function):
        op = tg.define_op("same name", lambda x: function(np.asarray(x)), None)
        return lambda x: [op(x * 2) + 1]

    assert work(with_op(np.cbrt)) == ALL
    assert work(with_op(np.sinc)) == {"planning"}


def test_other_constants_are_another_program(folder, work):
    for scale in (X, X + 1, 0.0, -0.0):
        assert "planning" in work(lambda x, scale=scale: [np.tanh(x * scale)])


def test_off_reads_and_writes_nothing(tmp_path, monkeypatch, work):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda *_: str(tmp_path / "user"))
    assert work() == work() == ALL  # conftest.py has set "off"
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv(cache.SETTING)
    work()
    assert list((tmp_path / "user").iterdir())


DAMAGE = {
    "emptied": lambda data, other: b"",
    "cut short": lambda data, other: data[:-9],
    "one bit": lambda data, other: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    "another's contents": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_ignored_and_replaced(damage, folder, work):
    work()
    files = sorted(folder.iterdir())
    assert len(files) > 1
    for k, path in enumerate(files):
        path.write_bytes(DAMAGE[damage](path.read_bytes(), files[k - 1].read_bytes()))
        assert work() == ALL
        assert work() == set()


def test_code_of_another_processor_or_version_is_not_used(folder, work, monkeypatch):
    work()
    assert (
        work(target=RUNNABLE[0]._replace(features=RUNNABLE[0].features.rpartition(",")[0])) == ALL
    )
    monkeypatch.setattr(cache, "_version", lambda: ("another",))
    assert work() == ALL


@posix
@pytest.mark.parametrize("bit", [0o020, 0o002])
@pytest.mark.parametrize("what", ["files", "folder"])
def test_what_others_could_have_written_is_ignored(what, bit, folder, work):
    work()
    for path in [folder] if what == "folder" else folder.iterdir():
        assert path.stat().st_mode & 0o077 == 0
        path.chmod(path.stat().st_mode | bit)
    assert work() == ALL


@posix
def test_another_users_cache_is_ignored(folder, work, monkeypatch):
    work()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert work() == ALL


def test_a_cache_that_cannot_be_made_only_costs_time(folder, work):
    folder.write_text("a file is in the way")
    assert work() == work() == ALL


def test_the_longest_unused_files_go_and_the_users_own_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 350_000)
    keys = [cache.key(k) for k in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write({key: bytes(100_000)})
        os.utime(folder / f"{key}.code", (age, age))
    (folder / "notes.code").write_bytes(bytes(400_000))
    assert cache.read(keys[0]) == bytes(100_000)
    cache.write({keys[3]: bytes(100_000)})
    assert [cache.lacks(key) for key in keys] == [False, True, False, False]
    assert (folder / "notes.code").exists()


TRAIN = """
import numpy as np, tinygrad_mlp as tg
x = np.random.default_rng(0).normal(size=(150, 40))
model = tg.MLP([40, 70, 70, 2], dropout=0.1, seed=0)
print(*tg.fit(model, x, (x[:, 0] > 0) * 1, epochs=3, batch_size=64, seed=0, backend="native").loss)
"""


def test_processes_at_once_and_later_agree_to_the_bit_with_no_cache(folder):
    def train(setting=str(folder), script=TRAIN):
        environment = os.environ | {cache.SETTING: setting}
        return subprocess.check_output([sys.executable, "-c", script], env=environment)

    with ThreadPoolExecutor(3) as pool:
        losses = list(pool.map(train, [str(folder), str(folder), "off"]))
    without_planning = "from tinygrad_mlp.compiler.native import backend; del backend.Assembly"
    assert {*losses} == {train(script=without_planning + TRAIN)}


def test_programs_share_kernels_for_as_long_as_one_of_them_lives(monkeypatch):
    def compiled(length):
        x = np.linspace(0, 1, length)
        run = compile_function(lambda x: [np.exp(x) * 4711], [x], "native")
        return lambda: np.testing.assert_allclose(run(x)[0], np.exp(x) * 4711, 1e-14)

    first = compiled(640)
    monkeypatch.delattr(library, "compile_ir")
    second = compiled(1280)
    del first
    executable._compile.cache_clear()
    gc.collect()
    second()
