"""The default fit, which chooses its rounds on held-out rows, and what a warm start keeps of it."""

from dataclasses import replace

import cupy
import numpy as np
import pytest
from sklearn.base import clone

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival
from gpuboost.engine.training_data import TrainingData
from gpuboost.estimators import defaults, fitting, rounds
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from tests.standin.streams import created_streams
from tests.support import CPU, KERNEL_SETS, fit_everywhere, make_data, regressor
from tests.test_batches import cut

DEFAULT = CPU | {"n_jobs": 1}
QUICK = DEFAULT | {"learning_rate": 0.3, "max_depth": 2}
X, Y = make_data(300, 4)
NOISE = np.random.default_rng(0).normal(size=300)
NOISY_Y = Y + NOISE
GRADES = np.digitize(NOISY_Y, [1, 2, 3])


@pytest.fixture
def folds(monkeypatch):
    """Collects the training rows and the held-out rows of each fold that is made."""
    made = []
    make_fold = TrainingData.fold

    def note_fold(data, training_rows, held_rows):
        made.append((training_rows, held_rows))
        return make_fold(data, training_rows, held_rows)

    monkeypatch.setattr(TrainingData, "fold", note_fold)
    return made


@pytest.fixture
def trial_curves(monkeypatch):
    """Collects each trial's held-out losses, as bytes for each fold."""
    curves = []
    boost = rounds.boost

    def note_curves(boosters, monitor):
        boost(boosters, monitor)
        curves.append([booster.result().metrics[:, 1].tobytes() for booster in boosters])

    monkeypatch.setattr(rounds, "boost", note_curves)
    return curves


@pytest.fixture
def short_trials(monkeypatch):
    """Few rounds, for the kernel sets that are slow here."""
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 4)
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS_ON_LARGE_DATA", 4)


@pytest.fixture
def large_from_100_rows(monkeypatch):
    for name in ("LARGE_ROWS", "FEWEST_SAMPLED_ROWS", "MOST_FOLD_ROWS"):
        monkeypatch.setattr(defaults, name, 100)


FITS = {
    "regression": (BoostingRegressor(**QUICK), NOISY_Y, {"sample_weight": 1.0 + GRADES}),
    "counts": (BoostingRegressor(**QUICK, loss="poisson"), GRADES, {"offset": X[:, 3] / 9}),
    "classes": (BoostingClassifier(**QUICK), GRADES, {}),
    "ranking": (BoostingRanker(**QUICK), GRADES, {"qid": np.arange(300) % 30}),
    "survival": (BoostingSurvival(**QUICK), np.exp(-NOISY_Y), {"event": X[:, 3] > -1}),
}


@pytest.mark.parametrize("name", FITS)
def test_model_is_the_one_that_its_parameters_give(name, folds):
    model, target, arguments = FITS[name]
    model = clone(model).fit(X, target, **arguments)
    assert 3 < model.n_estimators_ == model.parameters_["n_estimators"] < 300
    assert np.sort(np.concatenate([held for _, held in folds])).tolist() == list(range(300))

    folds.clear()
    given = clone(model).set_params(**model.parameters_).fit(X, target, **arguments)
    assert given.fingerprint_ == model.fingerprint_
    assert folds == []


def test_trial_finds_the_best_round_of_separate_fits(folds, monkeypatch):
    """Each column has few values, so that a fold's own bins are those of all rows."""
    monkeypatch.setattr(defaults, "LEAST_PATIENCE", 100)  # The trial then sees all rounds that the separate fits have.
    coarse = np.rint(X * 2) + np.arange(4)
    model = BoostingRegressor(**QUICK).fit(coarse, NOISY_Y)
    curves = []
    for training, held in folds:
        separate = clone(model).set_params(**model.parameters_ | {"n_estimators": 100}, early_stopping=False)
        separate.fit(coarse[training], NOISY_Y[training], X_val=coarse[held], y_val=NOISY_Y[held])
        curves.append(separate.history_["validation"]["loss"])
    best_round = np.argmin(np.mean(curves, axis=0)) + 1
    assert model.n_estimators_ == round(best_round * 1.25**0.5)


@pytest.mark.parametrize("n_copies", [1, 3])
def test_noise_gets_hardly_any_rounds(n_copies):
    fresh, _ = make_data(500, 4, seed=1)
    variances = []
    for noise in np.random.default_rng(0).normal(size=(5, len(X))):
        model = BoostingRegressor(**DEFAULT).fit(np.tile(X, (n_copies, 1)), np.tile(noise, n_copies))
        variances.append(model.predict(fresh).var())
    assert max(variances) < 0.01
    assert np.mean(variances) < 0.005


def test_folds_that_disagree_earn_fewer_rounds():
    assert defaults.trusted_rounds(41, [9.0, 0.1, 0.1, 0.1, 0.1]) == 41
    assert defaults.trusted_rounds(41, [2.0, -1.0, 2.0, -1.0, -1.0]) == 1
    assert defaults.trusted_rounds(41, [2.0, 2.0, 1.0, 0.0, 0.0]) == pytest.approx(1 + 40 * 0.8)


def test_noiseless_data_ends_at_the_bound_or_once_it_is_learnt(monkeypatch):
    step = BoostingRegressor(**QUICK).fit(np.sign(X), np.sign(X[:, 0]))
    assert step.score(np.sign(X), np.sign(X[:, 0])) > 0.9999
    assert step.n_estimators_ < 40

    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 30)
    assert BoostingRegressor(**DEFAULT, learning_rate=defaults.LOWEST_RATE).fit(X, X[:, 0]).n_estimators_ == 30

    # An automatic rate is lowered, so that the same learning is spread over more rounds.
    refined = BoostingRegressor(**DEFAULT).fit(X, X[:, 0])
    assert refined.parameters_["learning_rate"] == defaults.LOWEST_REFINED_RATE
    assert refined.n_estimators_ == round(30 * defaults.LOWEST_RATE / defaults.LOWEST_REFINED_RATE)


@pytest.mark.parametrize("n_labels", [24, 100])
def test_labels_of_two_equal_rows_are_learnt(n_labels):
    labels = np.tile(np.arange(n_labels), 2)[:, None]
    target = NOISE[labels[:, 0]]
    model = BoostingRegressor(**DEFAULT, learning_rate=0.3, categorical_features=[0]).fit(labels, target)
    assert model.score(labels, target) > 0.9


def test_folds_are_stratified_and_keep_a_class_of_one_row(folds):
    classes = np.where(np.arange(300) < 10, 1, 0)
    classes[-1] = 2
    BoostingClassifier(**QUICK).fit(X, classes)
    assert [np.bincount(classes[held], minlength=3)[1:].tolist() for _, held in folds] == [[2, 0]] * 5


def test_folds_keep_whole_queries_and_their_copies(folds):
    original_query = np.tile(np.arange(300) % 30, 2)
    qid = original_query + np.repeat([0, 30], 300)
    BoostingRanker(**QUICK).fit(np.tile(X, (2, 1)), np.tile(GRADES, 2), qid=qid)
    assert len(folds) == 5
    for training, held in folds:
        assert len(held) == 120
        assert not set(original_query[training]) & set(original_query[held])


ONE_IN_300 = np.arange(300) == 7


@pytest.mark.parametrize(
    ("model", "n_rows", "target", "arguments"),
    [
        (BoostingRegressor(), 1, Y, {}),
        (BoostingClassifier(), 2, np.arange(2), {}),
        (BoostingClassifier(), 300, ONE_IN_300, {}),
        (BoostingRegressor(loss="poisson"), 300, ONE_IN_300 * 1.0, {}),
        (BoostingRanker(), 300, GRADES, {"qid": np.zeros(300)}),
        (BoostingSurvival(), 300, np.exp(Y), {"event": ONE_IN_300}),
    ],
    ids=["one row", "two rows", "one positive", "one claim", "one query", "one event"],
)
def test_rounds_go_by_rule_where_nothing_can_be_held_out(model, n_rows, target, arguments):
    model = clone(model).set_params(**QUICK | {"learning_rate": 0.5}).fit(X[:n_rows], target[:n_rows], **arguments)
    total_learning = 16 if n_rows == 1 else 8
    assert model.n_estimators_ == total_learning / 0.5


@pytest.mark.parametrize(
    ("n_rows", "n_telling_rows", "expected"),
    [(1000, 1000, (1, 5, 2.5)), (50_000, 50_000, (1, 2, 2.5)), (50_000, 100, (1, 5, 2.5)), (10**6, 100, (0.5, 1, 3))],
)
def test_more_rows_need_fewer_folds(n_rows, n_telling_rows, expected):
    assert defaults.plan_trial(n_rows, n_telling_rows) == expected


def test_large_data_holds_out_one_part_of_a_sample_with_all_rare_rows(large_from_100_rows, folds):
    features, target = make_data(1000, 3)
    is_rare = target > np.sort(target)[-21]
    model = BoostingClassifier(**DEFAULT, max_depth=2).fit(features, is_rare)
    ((training, held),) = folds
    assert 450 < len(training) + len(held) < 550
    assert (is_rare[training].sum(), is_rare[held].sum()) == (16, 4)
    assert model.parameters_["learning_rate"] == defaults.LOWEST_RATE


@pytest.mark.parametrize("is_large", [False, True])
def test_batches_give_the_same_model_in_no_more_passes(is_large, request):
    if is_large:
        request.getfixturevalue("large_from_100_rows")
    features, target = np.tile(X, (2, 1)), np.tile(NOISY_Y, 2)
    passes = []

    def batches():
        passes.append(1)
        yield features[:7].astype(np.float32), target[:7]
        yield features[7:], target[7:]

    model = BoostingRegressor(**QUICK).fit_batches(batches)
    assert len(passes) == 3
    assert model.fingerprint_ == BoostingRegressor(**QUICK).fit(features, target).fingerprint_


@pytest.mark.parametrize(("is_large", "lone_worker"), [(False, 0), (True, 0), (True, 1), (True, 2)])
def test_shards_have_the_local_fits_held_out_losses(is_large, lone_worker, trial_curves, short_trials, request):
    """Copies lie on other workers than their originals. One worker has a single row, which a sample leaves out."""
    if is_large:
        request.getfixturevalue("large_from_100_rows")
    features, target = np.tile(X[:150], (3, 1)), np.tile(GRADES[:150], 3)
    model = regressor(n_estimators="auto", max_depth=1, subsample=0.7)
    expected = clone(model).fit(features, target).fingerprint_
    owners = (lone_worker + np.array([1, 0, 1, 2])) % 3
    workers = fit_on_threads(model, cut((features, target), [1, 2, 200]), [], owners)
    assert [worker.fingerprint_ for worker in workers] == [expected] * 3
    assert trial_curves == [trial_curves[0]] * 4


def test_same_bytes_on_every_kernel_set(short_trials):
    model = regressor(n_estimators="auto", learning_rate=1.5, max_depth=1, subsample=0.7)
    assert fit_everywhere(model, X[:100], NOISY_Y[:100], is_costly=True).n_estimators_ < 4


def test_folds_of_a_gpu_have_the_cpus_losses_and_grow_side_by_side(short_trials, trial_curves, machine, monkeypatch):
    busy_streams = []
    collect = CudaRoundQueue.collect

    def count_busy_streams(queue):
        busy_streams.append(sum(len(stream.pending) > 10 for stream in created_streams))
        return collect(queue)

    model = regressor(n_estimators="auto", max_depth=2).fit(X, Y)
    regressor(device="cuda", n_estimators=1).fit(X, Y)  # The self-check is then done with.
    monkeypatch.setattr(CudaRoundQueue, "collect", count_busy_streams)
    with cupy.cuda.Stream(non_blocking=True):
        model.set_params(**KERNEL_SETS["cuda"]).fit(X, Y)
    assert trial_curves[0] == trial_curves[1]
    assert busy_streams[0] >= 5  # The stand-in runs nothing until the host first waits.


def test_best_candidate_is_fitted_and_resumed(monkeypatch, tmp_path):
    def depths(estimator, parameters, schema, n_rows):
        return [replace(parameters, max_depth=depth) for depth in (1, 3)]

    monkeypatch.setattr(fitting, "trial_candidates", depths)
    model = BoostingRegressor(**DEFAULT, learning_rate=0.5, checkpoint=tmp_path / "state")
    assert model.fit(X, Y).parameters_["max_depth"] == 3
    assert clone(model).fit(X, Y).fingerprint_ == model.fingerprint_


def test_metrics_and_watched_rows_do_not_change_the_choice():
    expected = BoostingRegressor(**QUICK).fit(X, NOISY_Y).fingerprint_
    model = BoostingRegressor(**QUICK, metrics=["mae"], early_stopping=False).fit(X, NOISY_Y, X_val=X, y_val=NOISE)
    assert model.fingerprint_ == expected


def test_callbacks_and_history_are_of_the_final_fit_and_one_bar_covers_all(capsys):
    BoostingRegressor(**QUICK).fit(X, NOISY_Y)  # A fit that compiles would say so in a line of its own.
    seen = []
    model = BoostingRegressor(**QUICK, verbose=True, callbacks=[lambda n_done, _: seen.append(n_done)]).fit(X, NOISY_Y)
    assert seen == list(range(1, model.n_estimators_ + 1))
    assert {part: len(curves["loss"]) for part, curves in model.history_.items()} == {"train": model.n_estimators_}

    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "choosing the rounds" in shown
    n_rounds = round(model.n_estimators_ / 1.25**0.5) + defaults.LEAST_PATIENCE + model.n_estimators_
    assert f"{n_rounds}/{n_rounds}" in shown


def press_ctrl_c(*_):
    raise KeyboardInterrupt


def press_ctrl_c_in_round_three(n_done, _):
    if n_done == 3:
        press_ctrl_c()


def test_ctrl_c_during_the_trial_leaves_the_earlier_model(monkeypatch):
    model = BoostingRegressor(**QUICK).fit(X, NOISY_Y)
    before = model.fingerprint_
    monkeypatch.setattr(rounds.Monitor, "review", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, NOISE)
    assert model.fingerprint_ == before


def test_checkpoint_keeps_the_choice_for_its_own_fit_alone(folds, tmp_path):
    expected = BoostingRegressor(**QUICK).fit(X, NOISY_Y)
    model = BoostingRegressor(**QUICK, checkpoint=tmp_path / "state")
    with pytest.raises(KeyboardInterrupt):
        clone(model).set_params(callbacks=[press_ctrl_c_in_round_three]).fit(X, NOISY_Y)

    folds.clear()
    assert model.fit(X, NOISY_Y).fingerprint_ == expected.fingerprint_
    assert folds == []
    with pytest.raises(ValueError, match="other data"):
        model.fit(X, NOISE)
    with pytest.raises(ValueError, match="other parameters"):
        model.set_params(learning_rate=0.2).fit(X, NOISY_Y)


# Warm starts


def test_warm_start_keeps_the_automatic_values_after_loading(tmp_path):
    first = BoostingClassifier(**DEFAULT).fit(X[:60], Y[:60] > 1)
    first.save(tmp_path / "model")
    total = first.n_estimators_ + 2
    model = gpuboost.load(tmp_path / "model").set_params(warm_start=True, n_estimators=total).fit(X, Y > 1)
    assert model.parameters_ == first.parameters_ | {"n_estimators": total}
    assert model.parameters_["min_samples_leaf"] == 2  # A first fit with given rounds would have 15.

    # The bound on a step goes by the rate, and so must follow it.
    model.set_params(n_estimators=total + 1, learning_rate=0.5).fit(X, Y > 1)
    assert model.parameters_["max_delta_step"] == 4


def test_warm_start_finishes_an_interrupted_default_fit():
    model = BoostingRegressor(**QUICK, callbacks=[press_ctrl_c_in_round_three])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, NOISY_Y)
    model.set_params(warm_start=True, callbacks=()).fit(X, NOISY_Y)
    assert model.fingerprint_ == BoostingRegressor(**QUICK).fit(X, NOISY_Y).fingerprint_


@pytest.mark.parametrize(
    ("n_estimators", "validation"), [("auto", {}), (5, {}), ("auto", {"X_val": X, "y_val": NOISE})]
)
def test_warm_start_that_would_add_no_round_says_how_to_add_some(n_estimators, validation):
    model = BoostingRegressor(**QUICK, n_estimators=n_estimators, warm_start=True).fit(X, NOISY_Y, **validation)
    with pytest.raises(ValueError, match=f"add no round.*above the {model.n_estimators_} rounds"):
        model.fit(X, Y)
