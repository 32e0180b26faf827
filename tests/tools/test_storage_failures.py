"""A save or a load that goes wrong says why, and changes nothing."""

import copy
import itertools
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tinygrad_mlp as tg
from tinygrad_mlp.nn.schema import Schema
from tinygrad_mlp.storage import load, save

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


def build(seed=1, width=5, activation="tanh", p=0.5, eps=1e-5, **dense):
    hidden = tg.Dense(4, width, activation, seed=seed, **dense)
    return tg.Sequential(hidden, tg.LayerNorm(width, eps), "relu", tg.Dropout(p, seed=seed))


@pytest.fixture
def path(tmp_path):
    model, path = build(seed=0).eval(), tmp_path / "model.safetensors"
    model.data_schema = Schema(("a", 1, ("b", "c"), "d"), None, "values")
    save(model, path, tg.Adam(model.parameters(), tg.StepDecay(0.1)))
    return path


def contents(path):
    with safe_open(path, "numpy") as stored:
        return json.loads(stored.metadata()["tinygrad_mlp"]), load_file(path)


def rewrite(path, description, arrays):
    """As a file without a checksum, so that the change is met by the checks behind that one."""
    if isinstance(description, dict):
        description = {key: value for key, value in description.items() if key != "checksum"}
    save_file(arrays, path, {"tinygrad_mlp": json.dumps(description)})


def fingerprint(model, optimizer):
    if optimizer is not None:
        assert optimizer.state is not None  # made on first use, which is no change
    return pickle.dumps((model, optimizer))


def assert_refused(path, message, model=None, optimizer=None):
    model = build() if model is None else model
    before = fingerprint(model, optimizer)
    with pytest.raises(ValueError, match=message) as error:
        load(path, model, optimizer)
    assert str(path) in str(error.value)
    assert fingerprint(model, optimizer) == before


@pytest.mark.parametrize("length", [0, 5, 8, 200, -1])
def test_a_truncated_file(path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(path, "cut short")


def test_a_changed_byte_anywhere_is_refused_or_changes_nothing(path):
    content, whole = path.read_bytes(), fingerprint(load(path), None)
    body = 8 + int.from_bytes(content[:8], "little")
    for place in range(0, len(content), 3):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        try:
            loaded = load(path)
        except ValueError as error:
            assert place < body or "checksum" in str(error)
        else:  # as when the byte is in the word "checksum"
            assert place < body
            assert fingerprint(loaded, None) == whole


@pytest.mark.parametrize(
    ("old", "new"), [(b"0.5", b"0.4"), (b"relu", b"tanh"), (b'0.bias":{', b'0.bian":{')]
)
def test_the_checksum_covers_the_description_and_the_names(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert_refused(path, "checksum")


def interrupted(action, line):
    """Whether Ctrl-C, pressed before the `line`th line that the library runs, came in time."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if "tinygrad_mlp" in frame.f_globals.get("__name__", "") else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("from_file", [True, False], ids=["load", "load_state_dict"])
def test_ctrl_c_at_any_moment_leaves_all_old_or_all_new(path, from_file):
    state, outcomes = build(seed=0).state_dict(), set()
    state = {name: array + 1 for name, array in state.items()}
    for line in itertools.count(0, 11 if from_file else 1):
        model = build()
        optimizer = tg.Adam(model.parameters())
        action = partial(model.load_state_dict, state)
        action = partial(load, path, model, optimizer) if from_file else action
        was_interrupted = interrupted(action, line)
        values = [tensor.tolist() for tensor in model.named_tensors().values()]
        outcomes.add(repr((values, model.training, model.data_schema, optimizer.schedule)))
        if not was_interrupted:
            break
    assert len(outcomes) == 2


def test_foreign_files(path):
    path.write_bytes(pickle.dumps(build()))
    assert_refused(path, "not a safetensors file")
    save_file(build().state_dict(), path)
    assert_refused(path, "tg.save did not write it.*load_state_dict")
    for text in ["{", "[" * 100_000, "[]"]:
        save_file({}, path, {"tinygrad_mlp": text})
        assert_refused(path, "damaged")


@pytest.mark.parametrize(
    ("dtype", "shape"), [("F64", [10**6, 10**6]), ("BF16", [2]), ("F8_E4M3", [4])]
)
def test_a_header_with_a_false_size_or_an_unknown_dtype(path, dtype, shape):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": {"tinygrad_mlp": '{"version": 1}'}, "w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    assert_refused(path, "damaged")


def test_a_newer_file(path):
    rewrite(path, {"version": 2}, {})
    assert_refused(path, "version 2.*Upgrade")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        load(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match="create the folder"):
        save(build(), tmp_path / "nothing" / "model")
    with pytest.raises(OSError, match="not a regular file"):
        save(build(), tmp_path)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"width": 6}, r"\(4, 5\) in the file, but float64 of shape \(4, 6\)"),
        ({"dtype": np.float32}, "float64 .* in the file, but float32"),
        ({"bias": False}, "'layers.0.bias' .* but absent"),
        ({"activation": "relu"}, "'activation' of layers.0 is tanh in the file, but relu"),
        ({"activation": np.sin}, "'activation' of layers.0"),
        ({"eps": 0.1}, "'eps' of layers.1"),
        ({"p": 0.1}, "'p' of layers.3"),
    ],
)
def test_another_model(path, difference, message):
    assert_refused(path, message, build(**difference))


def test_another_function_between_layers(path):
    model = build()
    model.layers[2] = tg.gelu
    assert_refused(path, "'layers' of the model", model)


def test_an_optimizer_that_does_not_fit_leaves_the_model_alone_too(path):
    model = build()
    weights = model.parameters()
    assert_refused(path, "Adam in the file, but AdamW", model, tg.AdamW(weights))
    assert_refused(path, "'params'", model, tg.Adam(weights[::-1]))
    assert_refused(path, "not part of the model", model, tg.Adam(build().parameters()))

    description, arrays = contents(path)
    rewrite(path, description, arrays | {"optimizer/mean.0": np.zeros(3)})
    assert_refused(path, r"'mean.0' is float64 of shape \(3,\)", model, tg.Adam(weights))

    other = build(seed=2)
    save(other, path, tg.Adam(other.parameters(), lambda epoch: 0.1))
    assert_refused(path, "custom schedule", model, tg.Adam(weights))
    save(other, path)
    assert_refused(path, "saved without an optimizer", model, tg.Adam(weights))


def test_wrong_arguments(path):
    model, before = build(), path.read_bytes()
    with pytest.raises(TypeError, match=r"save\(model, path, optimizer\) needs a tg.Module"):
        save(path, model)
    with pytest.raises(TypeError, match=r"needs a tg\.Optimizer"):
        save(model, path, "adam")
    with pytest.raises(ValueError, match="not part of the model"):
        save(model, path, tg.Adam(build().parameters()))
    with pytest.raises(ValueError, match="into=model"):
        load(path, optimizer=tg.Adam(model.parameters()))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("sizes", "shape"), [([4000, 4000], (4, 5)), ([4000, 0], (4000, 0)), ([4], (4,))]
)
def test_false_sizes_allocate_nothing(path, sizes, shape):
    description, arrays = contents(path)
    description["modules"]["layers.0"]["sizes"] = sizes
    rewrite(path, description, arrays | {"layers.0.weight": np.zeros(shape)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": [{"module": ""}]}, "contains itself"),
        ({"layers": ["mish"]}, "does not know the function 'mish'"),
        ({"type": "Conv"}, "does not know the layer 'Conv'"),
    ],
)
def test_an_architecture_that_cannot_be_built(path, change, message):
    description, arrays = contents(path)
    description["modules"][""] |= change
    rewrite(path, description, arrays)
    with pytest.raises(ValueError, match=message):
        load(path)


def spoiled(value):
    """Copies of a JSON value, each with one part missing or replaced."""
    yield from [None, -1, "x", [[]], {"x": {}}]
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            shorter = copy.copy(value)
            del shorter[key]
            yield shorter
            for part in spoiled(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


def test_any_damage_to_the_description_loads_whole_or_not_at_all(path):
    description, arrays = contents(path)
    for damaged in spoiled(description):
        rewrite(path, damaged, arrays)
        model = build()
        optimizer = tg.Adam(model.parameters())
        before = fingerprint(model, optimizer)
        for arguments in [(), (model, optimizer)]:
            try:
                loaded = load(path, *arguments)
            except ValueError:
                assert fingerprint(model, optimizer) == before
            else:
                assert np.array_equal(loaded[0].weight.numpy(), arrays["layers.0.weight"])


@posix_only
@pytest.mark.parametrize("reaction", ["SIG_DFL", "SIG_IGN"], ids=["killed", "no room"])
def test_a_save_that_stops_halfway_leaves_the_previous_file(path, reaction):
    before = path.read_bytes()
    # Passing the limit on a file's size kills the process or, with the signal ignored, fails.
    script = f"""
import resource, signal, sys, tinygrad_mlp as tg, tinygrad_mlp.storage, safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.{reaction})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
tg.storage.save(tg.Dense(100, 100), sys.argv[1])
"""
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    leftovers = [file.stat().st_size for file in path.parent.iterdir() if file != path]
    if reaction == "SIG_DFL":
        assert (run.returncode < 0, leftovers) == (True, [10_000])
    else:
        assert ("OSError" in run.stderr, leftovers) == (True, [])


@posix_only
def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    save(tg.Dense(2, 2), link)
    assert link.is_symlink()
    assert isinstance(load(path), tg.Dense)
    assert path.stat().st_mode & 0o777 == 0o640
