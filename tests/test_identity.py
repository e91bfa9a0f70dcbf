"""A checkpoint is matched by what the fit computes, and its file leaves nothing beside it."""

import os

import numpy as np
import pytest

from gpuboost import losses
from gpuboost.model import files
from tests.support import make_data, regressor, run_python

X, Y = make_data(60, 4)


def stretched(factor):
    """Losses that have one name and one repr."""

    class Stretched(losses.Loss):
        def value(self, y, score):
            return (score - factor * y) ** 2 / 2

        def derivatives(self, y, score):
            return score - factor * y, 1.0

    return Stretched()


def with_note(loss):
    loss.note = object()  # Its repr has an address.
    return loss


def error_to_the(power):
    return lambda y, prediction: np.mean(np.abs(y - prediction) ** power)


def fit(path, parameters):
    """The numbers of the rounds that were run."""
    rounds = []
    model = regressor(kernels="portable", n_estimators=1, max_depth=1, checkpoint=path / "state", **parameters)
    model.set_params(callbacks=[lambda n_done, _: rounds.append(n_done)]).fit(X, Y)
    return rounds


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"loss": with_note(stretched(2))}, {"loss": with_note(stretched(2))}),
        ({"loss": "quantile", "quantile": 0.9}, {"loss": losses.Quantile([0.9])}),
        ({"l2_regularization": 2}, {"l2_regularization": 2.0}),
        ({"monotonic_cst": {2: 1, 0: -1}}, {"monotonic_cst": np.array([-1, 0, 1, 0])}),
        ({"interaction_cst": [[1, 0], [2, 3]]}, {"interaction_cst": [{3, 2}]}),
        ({"metrics": [error_to_the(3)]}, {"metrics": [error_to_the(3)]}),
    ],
)
def test_the_same_fit_in_other_words_resumes(first, second, tmp_path):
    assert fit(tmp_path, first) == [1]
    assert fit(tmp_path, second) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"loss": stretched(1)}, {"loss": stretched(2)}),
        ({"loss": losses.Huber(1.0)}, {"loss": losses.Huber(2.0)}),
        ({"interaction_cst": [[0, 1]]}, {"interaction_cst": [[0, 2]]}),
        ({"metrics": [error_to_the(1)]}, {"metrics": [error_to_the(3)]}),
    ],
)
def test_another_fit_is_refused(first, second, tmp_path):
    fit(tmp_path, first)
    with pytest.raises(ValueError, match="other parameters"):
        fit(tmp_path, second)


def test_killed_writer_leaves_nothing_that_outlasts_the_next_write(tmp_path):
    target = tmp_path / "state"
    target.write_bytes(b"old")
    printed = run_python(f"""
        import os, runpy
        write_whole = runpy.run_path({files.__file__!r})["write_whole"]
        for fatal_call in ("fsync", "replace", "replace"):
            if os.fork() == 0:
                setattr(os, fatal_call, lambda *_: os._exit(1))
                write_whole({str(target)!r}, b"new")
            os.wait()
            print(len(os.listdir({str(tmp_path)!r})))
    """)
    can_write_unnamed = files.write_unnamed(tmp_path / "trial", [])
    (tmp_path / "trial").unlink(missing_ok=True)
    assert printed.split() == (["1", "2", "3"] if can_write_unnamed else ["2", "3", "4"])
    assert target.read_bytes() == b"old"

    files.write_whole(target, b"new")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"new"


def test_writers_of_one_path_do_not_fail_each_other(tmp_path, monkeypatch):
    target = tmp_path / "state"

    def let_another_finish(source, destination):
        monkeypatch.undo()
        files.write_whole(target, b"other")
        os.replace(source, destination)

    monkeypatch.setattr(os, "replace", let_another_finish)
    files.write_whole(target, b"own")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == b"own"
