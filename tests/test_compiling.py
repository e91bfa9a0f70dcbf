"""Whatever happens to a cache of compiled kernels costs only a compilation, and a fit says when it compiles."""

import errno
import os
import signal
import sys
from pathlib import Path

import cupy
import numba
import numpy as np
import pytest

from gpuboost.kernels import loading
from gpuboost.kernels.cpu import cache, compiler
from gpuboost.kernels.cuda import compiler as cuda_compiler
from gpuboost.kernels.notice import announcing_compilation
from tests.support import make_data, regressor


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, which also takes the kernels of this file."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "check_digest_covers", lambda function: None)
    return tmp_path / "gpuboost"


def make_kernel(factor):
    """Like a loss's kernel, this closes over a constant. Each call gives what a new process would have."""

    @compiler.kernel
    def multiply(values):
        return values[0] * factor

    return multiply


def run(factor, dtype=np.float64):
    """The result of a new kernel, and whether it had to be compiled."""
    kernel = make_kernel(factor)
    return kernel(np.array([5], dtype)), bool(kernel.stats.cache_misses)


def test_entries_written_at_the_same_time_stay_apart(folder, monkeypatch):
    """All three compile and write before any file appears, and then the files appear in the opposite order."""
    cases = [(2, np.float64), (3, np.float64), (3, np.int32)]
    renames = []
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda source, target: renames.append((source, target)))
        assert [run(*case) for case in cases] == [(10, True), (15, True), (15, True)]
    for source, target in reversed(renames):
        source.replace(target)
    assert [run(*case) for case in cases] == [(10, False), (15, False), (15, False)]


def test_damaged_entry_is_compiled_again_and_mended(folder):
    run(3)
    (other_entry,) = folder.iterdir()
    run(2)
    (entry,) = set(folder.iterdir()) - {other_entry}
    sound = entry.read_bytes()
    flipped = bytearray(sound)
    flipped[len(sound) // 3] ^= 1
    for damaged in (b"", sound[:-1], flipped, other_entry.read_bytes()):
        entry.write_bytes(damaged)
        assert run(2) == (10, True)
        assert run(2) == (10, False)


def test_changed_source_is_compiled_again(folder, monkeypatch):
    run(2)
    monkeypatch.setattr(compiler, "SOURCE_DIGEST", "another")
    assert run(2) == (10, True)


def test_full_disk_leaves_no_file(folder, monkeypatch):
    def write_a_little(path, contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_little)
    assert run(2) == (10, True)
    assert list(folder.iterdir()) == []


def test_next_folder_serves_when_one_cannot_be_written(folder, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "cache_folders", lambda: [tmp_path / "file" / "cache", folder])
    assert run(2) == (10, True)
    assert run(2) == (10, False)


def do_nothing(number):
    pass


@pytest.mark.parametrize(
    "start_compiler",
    [lambda: run(2), lambda: compiler.compile_callback(do_nothing, (numba.int64,))],
    ids=["kernel", "operation"],
)
def test_ctrl_c_within_llvm_is_not_lost(start_compiler, folder, ctrl_c_raises):
    def press_in_callback(frame, event, _):
        if frame.f_code.co_name == "_raw_object_cache_notify":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(press_in_callback)
    try:
        with pytest.raises(KeyboardInterrupt):
            start_compiler()
    finally:
        sys.setprofile(None)
    assert len(list(folder.iterdir())) == 1


def test_only_a_real_compilation_is_announced_and_only_once(folder, capsys):
    for n_expected in (1, 0):
        with announcing_compilation(is_shown=True):
            run(2)
            run(3)
        assert capsys.readouterr().err.count("is compiling kernels for this CPU") == n_expected


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "is_announced"),
    [(True, False, True), ("auto", True, True), ("auto", False, False), (False, True, False)],
)
def test_fit_announces_where_it_would_show_progress(verbose, is_terminal, is_announced, folder, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    X, y = make_data(n_rows=50)
    regressor(kernels="portable", n_estimators=1, verbose=verbose, callbacks=[lambda *_: not run(2)]).fit(X, y)
    assert ("is compiling" in capsys.readouterr().err) == is_announced


@pytest.fixture
def own_environment(monkeypatch):
    """Restores the variables that the fallbacks set."""
    for name in ("CUPY_CACHE_IN_MEMORY", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(name, "0")


def test_cupy_compiles_on_a_full_disk_and_says_so(own_environment, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    loading.cuda_kernels(0, n_jobs=1)
    monkeypatch.setattr(cupy.cuda.compiler.tempfile, "TemporaryDirectory", refuse)
    with announcing_compilation(is_shown=True):
        source = 'extern "C" __global__ void seven(int* out) { *out = 7; }'
        out = cupy.empty(1, np.int32)
        cupy.RawKernel(source, "seven")((1,), (1,), (out,))
    assert out.get().tolist() == [7]
    assert capsys.readouterr().err.count("is compiling kernels for this GPU") == 1


def test_cupy_gets_a_folder_when_its_own_cannot_be_made(own_environment, tmp_path):
    (tmp_path / "file").touch()
    os.environ["CUPY_CACHE_DIR"] = str(tmp_path / "file" / "cache")
    cuda_compiler.ensure_cache_folder()
    assert Path(os.environ["CUPY_CACHE_DIR"]).is_dir()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
