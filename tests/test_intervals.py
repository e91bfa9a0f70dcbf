"""Held-out predictions, the intervals that they give, and calibrated quantiles."""

import pickle

import cupy
import dask.array
import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.model_selection import TimeSeriesSplit

import gpuboost
import gpuboost.dask
from benchmarks.shards import fit_on_threads
from gpuboost import BoostingRegressor, BoostingRegressorCV
from gpuboost.engine import evidence, held_out, loop, matching
from gpuboost.engine.calibrating import calibrate
from gpuboost.engine.held_out import HeldOut
from gpuboost.engine.training_data import TrainingData
from gpuboost.estimators import defaults
from gpuboost.kernels.formulas import ARRAY_FORMULAS
from gpuboost.model import container
from gpuboost.model.model import Model
from tests.support import PLAIN, assert_same_outcome, fit_everywhere, make_data, outcome, regressor
from tests.test_batches import cut
from tests.test_default_fit import press_ctrl_c_in_round_three

X, Y = make_data(300, 4)
VALIDATION = {"X_val": X[200:], "y_val": Y[200:]}
BAND = {"loss": "quantile", "quantile": [0.05, 0.95]}
AUTO = {"n_estimators": "auto", "n_jobs": 1}


def uneven_noise(n_rows, seed):
    """The noise grows with the mean, from a standard deviation of 0.2 to one of 2."""
    rng = np.random.default_rng(seed)
    features = rng.uniform(size=(n_rows, 4))
    return features, 10 * features[:, 0] + (0.2 + 1.8 * features[:, 0]) * rng.normal(size=n_rows)


def share_within(intervals, target, weight=None):
    return np.average((intervals[:, 0] <= target) & (target <= intervals[:, 1]), weights=weight)


def intervals_from(scores, target, new_scores, coverage, weight=None, loss="squared_error"):
    """Those of a model that has had these held-out predictions."""
    model = regressor(n_estimators=1, loss=loss).fit(X, Y + 5).model_
    model = calibrate(model, HeldOut(scores[:, None], target, weight))
    return model.intervals(np.asarray(new_scores, float)[:, None], ARRAY_FORMULAS, coverage)


def median_gap(of_fold, of_final):
    """How far a fold's held-out scores move, if its training rows are too few for several groups."""
    return np.sort(np.sort(of_final) - np.sort(of_fold))[len(of_fold) // 2]


@pytest.fixture
def seen(monkeypatch):
    """Collects the held-out predictions that models are calibrated by."""
    collected = []
    sampled = HeldOut.sampled
    monkeypatch.setattr(HeldOut, "sampled", lambda rows: collected.append(sampled(rows)) or collected[-1])
    return collected


# The summary


@pytest.mark.parametrize(("n_rows", "coverage", "rank"), [(19, 0.9, 1), (39, 0.9, 2), (38, 0.9, 1), (99, 0.5, 25)])
def test_bounds_are_the_conformal_ranks(n_rows, coverage, rank):
    target = np.random.default_rng(0).normal(size=n_rows)
    (found,) = intervals_from(np.zeros(n_rows), target, [10], coverage)
    assert found == pytest.approx(10 + np.sort(target)[[rank - 1, -rank]])


def test_many_rows_leave_a_small_summary_that_errs_to_the_safe_side(seen):
    rng = np.random.default_rng(0)
    target = rng.normal(size=19_999)
    for coverage in (0.1, 0.5, 0.9, 0.999, 0.9999):
        ((low, high),) = intervals_from(np.zeros(len(target)), target, [0], coverage)
        missed = 1 - share_within(np.array([[low - 1e-9, high + 1e-9]]), target)
        assert 0.96 * (1 - coverage) - 1e-4 <= missed <= 1 - coverage
    model = regressor(n_estimators=1).fit(X, Y).model_
    calibration = calibrate(model, HeldOut(rng.normal(size=(50_000, 1)), rng.normal(size=50_000), None)).calibration
    assert sum(array.nbytes for array in calibration.arrays().values()) < 12_000
    assert 19_000 < len(seen[-1].target) < 21_000


def test_widths_follow_the_prediction_only_in_the_tail_where_the_rows_show_it():
    rng = np.random.default_rng(0)
    scores, noise = rng.uniform(1, 5, 6000), rng.normal(size=6000)
    target = scores + np.where(noise > 0, noise * scores, noise)
    errors = intervals_from(scores, target, [1.5, 4.5], 0.9) - [[1.5], [4.5]]
    assert errors == pytest.approx(1.645 * np.array([[-1, 1.5], [-1, 4.5]]), rel=0.12)


def test_outliers_do_not_widen_their_neighbours():
    rng = np.random.default_rng(0)
    scores = rng.uniform(1, 5, 3000)
    target = scores + rng.normal(size=3000)
    target[:3] = [1e9, 1e308, -1e308]
    assert np.diff(intervals_from(scores, target, scores, 0.9)) == pytest.approx(3.29, rel=0.1)


def test_coverage_is_a_share_of_the_weight():
    rng = np.random.default_rng(0)
    weight = rng.choice([1.0, 9.0], 5000)
    target = weight * rng.normal(size=5000)
    intervals = intervals_from(np.zeros(5000), target, [0], 0.8, weight)
    assert share_within(intervals, target, weight) == pytest.approx(0.805, abs=0.005)
    assert intervals_from(np.zeros(5000), target, [0], 0.8, weight * 2.0**-900).tolist() == intervals.tolist()


@pytest.mark.parametrize("loss", ["poisson", "squared_error"])
def test_zeros_are_covered_wherever_they_are_common(loss):
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(-4, 4, 8000))
    counts = rng.poisson(means).astype(float)
    scores = np.log(means) if loss == "poisson" else means
    intervals = intervals_from(scores, counts, scores, 0.9, loss=loss)
    assert (intervals[means < 2, 0] == 0).all()
    assert (intervals[means > 10, 0] > 0).all()
    for rows in (means < 1, means > 10):
        assert 0.86 < share_within(intervals[rows], counts[rows]) < 0.98


def test_spread_of_a_log_link_reaches_beyond_the_held_out_exposures():
    rng = np.random.default_rng(0)
    means = rng.uniform(100, 200, 4000)
    (found,) = intervals_from(np.log(means), rng.poisson(means), [np.log(10_000)], 0.9, loss="poisson")
    assert found - 10_000 == pytest.approx([-164.5, 164.5], rel=0.12)


def test_bound_just_inside_a_whole_target_takes_it_in():
    target = np.tile([1.0, 2, 2, 2, 3, 3, 3, 4], 10)
    target[:2] = [0, 5]
    assert intervals_from(np.zeros(80), target, [-0.01, 0.01], 0.9).round(2).tolist() == [[0.99, 4], [1, 4.01]]


# Fits


@pytest.mark.parametrize("source", ["trial", "validation", "early stopping", "grid", "portfolio"])
def test_intervals_cover_new_rows_at_any_level(source):
    features, target = uneven_noise(4000, seed=0)
    new_features, new_target = uneven_noise(10_000, seed=1)
    model = {
        "trial": regressor(**AUTO),
        "validation": regressor(**AUTO),
        "early stopping": regressor(**AUTO, early_stopping=True, validation_fraction=0.5),
        "grid": BoostingRegressorCV(**PLAIN | {"n_estimators": 20}, param_grid={"max_depth": [1, 3]}, cv=3),
        "portfolio": BoostingRegressorCV(n_estimators=15, learning_rate=0.3, cv=2, n_jobs=1, device="cpu"),
    }[source]
    if source == "validation":
        model.fit(features[:2000], target[:2000], X_val=features[2000:], y_val=target[2000:])
    else:
        model.fit(features, target)
    for coverage, error in [(0.5, 0.04), (0.9, 0.025), (0.99, 0.01)]:
        intervals = model.predict_interval(new_features, coverage)
        assert share_within(intervals, new_target) == pytest.approx(coverage, abs=error)
    for rows in (new_features[:, 0] < 0.2, new_features[:, 0] > 0.8):
        assert share_within(model.predict_interval(new_features[rows]), new_target[rows]) > 0.85


def test_intervals_cover_a_skewed_target_whose_folds_differ_from_the_final_model():
    """Unless the folds' scores are matched to the final model's, the 80% intervals cover under half of the rows."""
    rng = np.random.default_rng(3)
    features = rng.normal(size=(7000, 5))
    signal = 2 * features[:, 0] + np.sin(3 * features[:, 1]) + features[:, 2] * features[:, 3]
    target = np.exp(0.6 * signal + 0.5 * rng.normal(size=7000))
    model = BoostingRegressor(n_jobs=1, device="cpu").fit(features[:2000], target[:2000])
    for coverage in (0.5, 0.8, 0.95):
        intervals = model.predict_interval(features[2000:], coverage)
        assert share_within(intervals, target[2000:]) == pytest.approx(coverage, abs=0.05)


@pytest.mark.parametrize("factor", [2.0**-700, 2.0**700])
def test_targets_whose_squares_no_float_holds(factor, tmp_path):
    model = regressor(**AUTO)
    expected = model.fit(X, Y).predict_interval(X)
    model.fit(X, Y * factor).save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").predict_interval(X) / factor == pytest.approx(expected)
    for chooser in (regressor(early_stopping=True), BoostingRegressorCV(**PLAIN, param_grid={})):
        with pytest.raises(ValueError, match=r"cannot be chosen by 'loss'.*metrics='rmse'"):
            chooser.fit(X, Y * factor)


def test_normal_loss_widens_intervals_where_only_the_noise_differs():
    features, target = uneven_noise(6000, seed=0)
    noise = 1000 * (target - 10 * features[:, 0])
    model = regressor(loss="normal", n_estimators=30, max_depth=2, min_samples_leaf=50)
    model.fit(features[:3000], noise[:3000], X_val=features[3000:], y_val=noise[3000:])
    widths = np.diff(model.predict_interval(features))[:, 0]
    assert np.median(widths / (3290 * (0.2 + 1.8 * features[:, 0]))) == pytest.approx(1, abs=0.1)
    assert np.corrcoef(widths, features[:, 0])[0, 1] > 0.9


def test_trials_predictions_are_those_of_separate_fits_at_the_best_round(seen, monkeypatch):
    """Each column has few values, so that a fold's own bins are those of all rows."""
    folds = []
    make_fold = TrainingData.fold
    monkeypatch.setattr(TrainingData, "fold", lambda data, *rows: folds.append(rows) or make_fold(data, *rows))
    coarse, offset = np.rint(X * 2) + np.arange(4), X[:, 3]
    model = regressor(**AUTO).fit(coarse, Y + offset, offset=offset)
    separate = clone(model).set_params(n_estimators=round(model.n_estimators_ / 1.25**0.5))
    of_final = model.predict(coarse, offset=offset)
    expected = []
    for training, held in folds:
        separate.fit(coarse[training], (Y + offset)[training], offset=offset[training])
        of_fold = separate.predict(coarse, offset=offset)
        expected.append(of_fold[held] + median_gap(of_fold[training], of_final[training]))
    assert seen[0].scores[:, 0] == pytest.approx(np.concatenate(expected))


@pytest.mark.parametrize("stops_early", [False, True])
def test_validation_predictions_are_the_models_own(stops_early, seen):
    model = regressor(n_estimators=200, learning_rate=0.9, early_stopping=stops_early, n_iter_no_change=5)
    model.fit(X[:200], Y[:200], **VALIDATION)
    assert (model.n_estimators_ < 200) == stops_early
    assert seen[0].scores[:, 0].tolist() == model.predict(X[200:]).tolist()


def test_search_leaves_out_rows_without_weight_or_prediction(seen):
    weight = np.arange(300) % 3
    search = BoostingRegressorCV(**PLAIN, param_grid={}, cv=TimeSeriesSplit(2)).fit(X, Y, weight)
    is_held = (weight > 0) & (np.arange(300) >= 100)
    expected = search.oof_prediction_.copy()
    for fold, start in zip(search.fold_estimators_, (100, 200), strict=True):
        training = X[:start][weight[:start] > 0]
        expected[start : start + 100] += median_gap(fold.predict(training), search.predict(training))
    assert seen[0].scores[:, 0].tolist() == expected[is_held].tolist()
    assert seen[0].target.tolist() == Y[is_held].tolist()


def test_each_target_has_its_own_intervals():
    targets = np.column_stack([Y, -100 * Y])
    model = regressor().fit(X[:200], targets[:200], X_val=X[200:], y_val=targets[200:])
    single = regressor().fit(X[:200], Y[:200], **VALIDATION).predict_interval(X)
    assert model.predict_interval(X) == pytest.approx(np.stack([single, -100 * single[:, ::-1]], axis=1), abs=1e-3)


def test_missing_targets_are_left_out_of_their_own_intervals():
    model = regressor(n_estimators=1).fit(X, np.column_stack([Y, Y, Y])).model_
    targets = np.column_stack([Y, np.where(np.arange(300) < 100, Y, np.nan), np.full(300, np.nan)])
    model = calibrate(model, HeldOut(np.zeros((300, 3)), targets, None))
    (found,) = model.intervals(np.zeros((1, 3)), ARRAY_FORMULAS, 0.9)
    expected = [intervals_from(np.zeros(n_rows), Y[:n_rows], [0], 0.9)[0].tolist() for n_rows in (300, 100)]
    assert found.tolist() == [*expected, [-np.inf, np.inf]]


@pytest.mark.parametrize(("loss", "lowest"), [("squared_error", -np.inf), ("poisson", 0)])
def test_too_few_rows_give_the_whole_range_and_say_so(loss, lowest):
    model = regressor(loss=loss).fit(X, Y + 5, X_val=X[:19], y_val=Y[:19] + 5)
    assert np.isfinite(model.predict_interval(X, 0.9)).all()
    with pytest.warns(UserWarning, match=r"too few for a coverage of 0.91.*up to 0.9\."):
        assert model.predict_interval(X[:1], 0.91).tolist() == [[lowest, np.inf]]


@pytest.mark.parametrize("coverage", [0, 1, 90, np.nan, "0.9", [0.5, 0.9]])
def test_wrong_coverage_is_refused(coverage):
    with pytest.raises(ValueError, match="coverage must be a number between 0 and 1"):
        regressor().fit(X, Y, **VALIDATION).predict_interval(X, coverage)


def test_model_without_held_out_rows_says_how_to_get_some():
    with pytest.raises(ValueError, match=r"n_estimators='auto'.*X_val.*early_stopping=True.*BoostingRegressorCV"):
        regressor().fit(X, Y).predict_interval(X)


# Equal bytes


def test_same_bytes_on_every_kernel_set(monkeypatch):
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 4)
    monkeypatch.setattr(held_out, "count_wanted_rows", lambda _: 80)
    monkeypatch.setattr(matching, "count_wanted_rows", lambda _: 400)
    model = regressor(n_estimators="auto", learning_rate=1.5, max_depth=1, subsample=0.7)
    assert fit_everywhere(model, X[:100], Y[:100], is_costly=True).model_.is_calibrated
    model = regressor(**BAND, max_depth=1, n_estimators=3)
    fitted = fit_everywhere(model, X[:200], Y[:200], is_costly=True, **VALIDATION)
    on_gpu = fitted.predict_interval(cupy.asarray(X))
    assert on_gpu.get().tobytes() == fitted.predict_interval(X).tobytes()
    assert fitted.predict_interval(X[:0]).shape == (0, 2)


@pytest.mark.parametrize(("loss", "has_validation"), [({}, False), (BAND, True)])
def test_same_bytes_however_the_rows_and_the_rounds_are_cut(loss, has_validation, monkeypatch):
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 8)
    monkeypatch.setattr(held_out, "count_wanted_rows", lambda _: 80)
    monkeypatch.setattr(matching, "count_wanted_rows", lambda _: 400)
    model = regressor(**loss, n_estimators=6 if has_validation else "auto", max_depth=1, learning_rate=1.0)
    rows = (X[:200], Y[:200], 1.0 + np.arange(200) % 3)
    validation = VALIDATION if has_validation else {}
    expected = outcome(clone(model).fit(*rows, **validation), X)
    assert "intervals" in expected

    batches = cut(rows, [1, 120])
    validation_batches = cut((X[200:], Y[200:]), [30, 31]) if has_validation else None
    others = [
        clone(model).fit(csr_array(rows[0]), *rows[1:], **validation),
        clone(model).fit_batches(batches, validation=validation_batches),
        *fit_on_threads(model, batches, validation_batches, [1, 0, 1], workers=[{"device": "cpu"}] * 2),
    ]
    monkeypatch.setattr(loop, "BURST_SECONDS", 0)
    for other in [*others, model.fit(*rows, **validation)]:
        assert_same_outcome(expected, outcome(other, X))


@pytest.mark.parametrize(("loss", "validation"), [({}, {}), (BAND, VALIDATION)])
def test_checkpoint_gives_the_same_intervals(loss, validation, tmp_path):
    model = regressor(**loss, **AUTO, n_iter_no_change=3)
    expected = outcome(clone(model).fit(X[:200], Y[:200], **validation), X)
    model.set_params(checkpoint=tmp_path / "state")
    with pytest.raises(KeyboardInterrupt):
        clone(model).set_params(callbacks=[press_ctrl_c_in_round_three]).fit(X[:200], Y[:200], **validation)
    for _ in ("from round three", "from the end"):
        assert_same_outcome(expected, outcome(model.fit(X[:200], Y[:200], **validation), X))


def test_dask_predicts_at_any_coverage():
    model = regressor().fit(X, Y, **VALIDATION)
    found = gpuboost.dask.predict(model, dask.array.from_array(X, (99, 4)), method="predict_interval", coverage=0.5)
    assert found.compute(scheduler="synchronous").tolist() == model.predict_interval(X, 0.5).tolist()


def test_held_out_predictions_need_no_walk_down_the_trees(monkeypatch):
    monkeypatch.setattr(evidence, "start_scores", None)
    assert regressor(**AUTO).fit(X[:200], Y[:200], **VALIDATION).model_.is_calibrated


# What stays true


def test_interrupted_default_fit_has_intervals_once_it_is_finished_on_its_own_rows(tmp_path):
    model = regressor(**BAND, **AUTO)
    expected = clone(model).fit(X, Y)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=[press_ctrl_c_in_round_three]).fit(X, Y)
    with pytest.raises(ValueError, match="needs held-out predictions"):
        model.predict_interval(X)
    model.save(tmp_path / "model")
    assert not model.set_params(warm_start=True, callbacks=()).fit(X, Y + 1).model_.is_calibrated

    finished = gpuboost.load(tmp_path / "model").set_params(warm_start=True).fit(X, Y)
    assert finished.fingerprint_ == expected.fingerprint_
    assert finished.predict_interval(X).tolist() == expected.predict_interval(X).tolist()


@pytest.mark.parametrize("validation", [{}, VALIDATION])
def test_warm_start_goes_on_from_the_unshifted_trees_and_calibrates_anew(validation):
    model = regressor(**BAND, early_stopping=False, warm_start=True)
    expected = clone(model).set_params(n_estimators=8).fit(X[:200], Y[:200], **validation)
    assert model.fit(X[:200], Y[:200], **VALIDATION).model_.calibration.shifts.any()
    model.set_params(n_estimators=8).fit(X[:200], Y[:200], **validation)
    assert model.fingerprint_ == expected.fingerprint_
    assert model.model_.is_calibrated == bool(validation)


def test_rows_that_a_warm_start_splits_off_calibrate_nothing():
    model = regressor(**AUTO).fit(X, Y)
    assert not model.set_params(warm_start=True, early_stopping=True).fit(X, Y).model_.is_calibrated


def test_file_and_pickle_keep_the_intervals(tmp_path):
    model = regressor(**BAND).fit(X[:200], Y[:200], **VALIDATION)
    model.save(tmp_path / "model")
    for restored in (gpuboost.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same_outcome(outcome(model, X), outcome(restored, X))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("0/lower/curves", lambda array: array[:, :0]),
        ("0/lower/curves", lambda array: array * 0),
        ("0/upper/curves", lambda array: array[:2]),
        ("0/upper/ladder", lambda array: array[:, ::-1]),
        ("0/upper/ladder", lambda array: array * np.nan),
        ("fitted_intercept", lambda array: array[:0]),
    ],
)
def test_wrong_summary_is_refused(name, change):
    contents = regressor().fit(X, Y, **VALIDATION).model_.to_contents()
    contents.arrays[f"calibration/{name}"] = change(contents.arrays[f"calibration/{name}"])
    with pytest.raises(ValueError, match="invalid calibration"):
        Model.from_contents(container.decode(container.encode(contents)))


# Quantiles


@pytest.mark.parametrize("levels", [0.95, [0.05, 0.1, 0.5, 0.9, 0.95]])
def test_overfitted_quantiles_are_moved_to_their_levels(levels):
    features, target = uneven_noise(4000, seed=0)
    new_features, new_target = uneven_noise(10_000, seed=1)
    model = regressor(loss="quantile", quantile=levels, n_estimators=60, early_stopping=False)
    errors = {}
    for calibrates in (False, True):
        model.set_params(calibrate_quantiles=calibrates)
        model.fit(features[:300], target[:300], X_val=features[300:], y_val=target[300:])
        quantiles = model.predict(new_features).reshape(10_000, -1)
        errors[calibrates] = np.abs((new_target[:, None] <= quantiles).mean(axis=0) - levels).max()
        assert (np.diff(quantiles) >= 0).all()
        assert share_within(model.predict_interval(new_features), new_target) == pytest.approx(0.9, abs=0.02)
    assert errors[True] < 0.02 < 0.05 < errors[False]


def test_shift_is_in_all_that_reads_the_model_and_changes_no_tree():
    treelite = pytest.importorskip("treelite")
    model = regressor(loss="quantile", quantile=0.95, **AUTO).fit(X, Y)
    plain = clone(model).set_params(calibrate_quantiles=False).fit(X, Y)
    (shift,) = model.model_.calibration.shifts
    predictions = model.predict(X)
    assert shift > 0.01
    assert model.model_.forest.nodes.tobytes() == plain.model_.forest.nodes.tobytes()
    assert predictions == pytest.approx(plain.predict(X) + shift)
    assert list(model.staged_predict(X))[-1].tolist() == predictions.tolist()
    assert model.shap_values(X).sum(axis=1) + model.expected_value_ == pytest.approx(predictions)
    assert treelite.gtil.predict(model.to_treelite(), model.encode(X)).ravel() == pytest.approx(predictions)


@pytest.mark.parametrize("level", [0.05, 0.5, 0.95])
def test_quantile_never_steps_over_a_pile_of_tied_targets(level):
    """The held-out quantiles lie a hair outside the zeros, and the final model's need not."""
    target = np.where(np.arange(1000) % 50 == 0, -np.sign(level - 0.4), 0.0)
    model = regressor(loss="quantile", quantile=level, n_estimators=1).fit(X, Y).model_
    scores = np.full((1000, 1), 1e-9 * np.sign(level - 0.4))
    assert calibrate(model, HeldOut(scores, target, None), shifts_quantiles=True).calibration.shifts == [0]


def test_absolute_error_is_not_shifted():
    model = regressor(loss="absolute_error", early_stopping=False)
    assert model.fit(X, Y, X_val=X, y_val=Y + 1).fingerprint_ == clone(model).fit(X, Y).fingerprint_
