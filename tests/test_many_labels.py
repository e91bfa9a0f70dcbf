"""Columns with many labels: what is learnt of them, that no target leaks, and pairs of them."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost import BoostingSurvival
from gpuboost.communicator import ALONE
from gpuboost.export.descriptions import describe_inputs
from gpuboost.labels.signals import Signal
from gpuboost.labels.statistics import learn_statistic
from tests.support import CPU, KERNEL_SETS, assert_same_outcome, classifier, fit_everywhere, outcome, regressor
from tests.test_batches import cut


def shops(codes, **other_columns):
    return pd.DataFrame({"shop": [f"s{code}" for code in codes], **other_columns})


def shop_effects(n_labels, rows_per_label, seed=0):
    """Each row's code and its label's standard normal effect, and the generator."""
    rng = np.random.default_rng(seed)
    codes = np.tile(np.arange(n_labels), rows_per_label)
    return codes, rng.normal(size=n_labels)[codes], rng


def kinds_of_features(model):
    return [feature.kind for feature in model.model_.schema.label_features.values()]


def correlation(first, second):
    return np.corrcoef(first, second)[0, 1]


# What is learnt


@pytest.mark.parametrize(("n_labels", "rows_per_label"), [(250, 60), (300, 60), (1500, 15)])
def test_labels_have_their_own_slopes(n_labels, rows_per_label):
    codes, slope, rng = shop_effects(n_labels, rows_per_label)
    X = shops(codes, x=rng.normal(size=len(codes)))
    y = slope * X["x"] + 0.3 * rng.normal(size=len(codes))
    is_test = np.arange(len(y)) < len(y) // 5
    model = regressor(n_estimators=100, max_depth=6, learning_rate=0.2).fit(X[~is_test], y[~is_test])
    assert model.score(X[is_test], y[is_test]) > 0.7


@pytest.mark.parametrize("rows_per_label", [2, 5, 15, 17])
@pytest.mark.parametrize("noise", [0.2, 2.0])
def test_effects_are_neither_exaggerated_nor_lost(rows_per_label, noise):
    """With the right shrinkage, the true effect is on average what was predicted."""
    codes, effect, rng = shop_effects(2000, rows_per_label)
    y = effect + noise * rng.normal(size=len(codes))
    predicted = regressor(n_estimators=15, max_depth=2, min_samples_leaf=30).fit(shops(codes), y).predict(shops(codes))
    best_correlation = (1 + noise**2 / rows_per_label) ** -0.5
    assert np.polyfit(predicted, effect, 1)[0] == pytest.approx(1, abs=0.15)
    assert correlation(predicted, effect) > best_correlation - 0.06


def test_effects_and_a_shared_slope_do_not_pass_for_own_slopes():
    codes, effect, rng = shop_effects(1000, 8)
    X = shops(codes, x=rng.normal(size=len(codes)), size=effect + 0.1 * rng.normal(size=len(codes)))
    model = regressor(n_estimators=1).fit(X, effect + X["x"] + 0.3 * rng.normal(size=len(codes)))
    assert [feature.along for feature in model.model_.schema.label_features.values()] == [None]


def test_counts_are_compared_with_exposure():
    codes, effect, rng = shop_effects(800, 6)
    exposure = 20 * np.exp(2 * rng.normal(size=800))[codes]
    y = rng.poisson(exposure * np.exp(0.5 * effect))
    model = regressor(loss="poisson", n_estimators=30).fit(shops(codes), y, offset=np.log(exposure))
    assert correlation(np.log(model.predict(shops(codes))), effect) > 0.85


def test_survival_goes_by_the_times():
    codes, effect, rng = shop_effects(400, 10)
    model = BoostingSurvival(**CPU, n_estimators=30).fit(shops(codes), rng.exponential(np.exp(-effect)))
    assert correlation(model.predict(shops(codes)), effect) > 0.88


def test_a_robust_loss_ignores_outliers():
    codes, effect, rng = shop_effects(500, 10)
    y = effect + 1e6 * (rng.random(len(codes)) < 0.03)
    model = regressor(loss="absolute_error", n_estimators=30).fit(shops(codes), y)
    assert np.median(np.abs(model.predict(shops(codes)) - effect)) < 0.2


def test_light_rows_count_for_little():
    codes, effect, rng = shop_effects(500, 10)
    is_light = rng.random(len(codes)) < 0.4
    y = np.where(is_light, -effect, effect) + 0.01 * rng.normal(size=len(codes))
    model = regressor(n_estimators=20).fit(shops(codes), y, np.where(is_light, 1, 1000))
    assert correlation(model.predict(shops(codes)), effect) > 0.98


@pytest.mark.parametrize("n_groups", [120, 500])
def test_new_groups_are_predicted_from_the_other_columns(n_groups):
    """Two ids each tell the target better than x does, but say nothing about a new group."""
    rng = np.random.default_rng(0)

    def groups(first_code):
        x = rng.normal(size=n_groups)
        group = np.arange(n_groups).repeat(30)
        y = (x + 0.5 * rng.normal(size=n_groups))[group] + 0.3 * rng.normal(size=len(group))
        return shops(first_code + group, till=[f"t{first_code + code}" for code in group], x=x[group]), y

    X, y = groups(0)
    assert regressor(n_estimators=40).fit(X, y).score(*groups(n_groups)) > 0.45


def test_a_few_groups_leave_the_trees_something_to_learn_from_their_column():
    rng = np.random.default_rng(0)
    group = np.arange(20).repeat(40)
    x = np.linspace(-2, 2, 20)
    y = (x + 0.5 * rng.normal(size=20))[group]
    model = regressor(n_estimators=40).fit(shops(group, x=x[group]), y)
    assert model.score(shops(range(20, 40), x=x), x) > 0.8


def test_hidden_rows_do_not_blur_a_target_that_the_label_decides():
    codes, effect, rng = shop_effects(100, 40)
    X = shops(codes, x=rng.normal(size=len(codes)))
    model = regressor(n_estimators=60, max_depth=3).fit(X, 5 * effect + X["x"])
    errors = model.predict(X.assign(x=-X["x"])) - (5 * effect - X["x"])
    assert errors.std() < 0.33  # With 3% of the labels hidden it is 0.5.


def test_few_missing_values_keep_their_own_effect():
    codes, effect, rng = shop_effects(600, 8)
    is_missing = rng.random(len(codes)) < 0.01
    X = shops(codes).mask(is_missing[:, None])
    model = regressor(n_estimators=30).fit(X, np.where(is_missing, 9, effect))
    assert model.predict({"shop": [None]}) == pytest.approx([9], abs=0.1)


# No leak


def test_a_statistic_sees_only_earlier_stages():
    codes, effect, rng = shop_effects(30, 12)
    residual = effect + rng.normal(size=len(codes))
    stage = rng.integers(0, 4, len(codes))
    rows_by_stage = [np.flatnonzero(stage == number) for number in range(4)]
    statistic = learn_statistic(codes, 30, Signal(residual, np.ones(len(codes))), rows_by_stage, ALONE)

    sums = np.bincount(codes, residual)
    smoothing = sums[0] / statistic.by_code[0] - 12
    assert smoothing == pytest.approx(1, abs=0.5)  # the noise's variance over that of the effects
    for row in range(len(codes)):
        earlier = residual[(codes == codes[row]) & (stage < stage[row])]
        expected = earlier.sum() / (len(earlier) + smoothing) if len(earlier) else np.nan
        assert statistic.by_row[row] == pytest.approx(expected, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("copies_of_positives", [1, 30])
def test_unique_ids_give_no_feature_however_rows_are_copied(copies_of_positives):
    rng = np.random.default_rng(0)
    X = shops(range(1500), x=rng.normal(size=1500))
    y = X["x"].to_numpy() + rng.normal(size=1500) > 2
    rows = np.arange(1500).repeat(np.where(y, copies_of_positives, 1))
    model = classifier().fit(X.iloc[rows], y[rows])
    assert model.feature_importances_.tolist() == [0, 1]


def test_equal_rows_of_a_label_do_not_give_their_class_away():
    """If rows that agree by chance stood together, each would see only those of the other class."""
    codes, effect, rng = shop_effects(1500, 6)
    probability = 1 / (1 + np.exp(-effect))
    model = classifier(n_estimators=15).fit(shops(codes), rng.random(len(codes)) < probability)
    predicted = model.predict_proba(shops(codes))[:, 1]
    assert np.polyfit(predicted, probability, 1)[0] == pytest.approx(1, abs=0.15)


# Training further


def grown_table(seed=0):
    codes, effect, rng = shop_effects(1500, 3, seed)
    x = rng.normal(size=len(codes))
    return shops(codes, x=x), effect + x + 0.1 * rng.normal(size=len(codes))


def test_warm_start_on_a_grown_table_is_as_good_as_one_fit():
    X, y = grown_table()
    X_test = X.assign(x=np.random.default_rng(1).normal(size=len(y)))
    y_test = y - X["x"] + X_test["x"]
    warm = regressor(n_estimators=10, warm_start=True).fit(X[:-20], y[:-20])
    warm.set_params(n_estimators=30).fit(X[::-1], y[::-1])
    cold = regressor(n_estimators=30).fit(X, y)
    assert warm.score(X_test, y_test) > cold.score(X_test, y_test) - 0.015


@pytest.mark.parametrize("earlier_parts", [[slice(0, 2000)], [slice(0, 4000), slice(4000, 8000)]])
def test_warm_start_corrects_statistics_that_saw_a_part_of_the_rows(earlier_parts):
    codes, effect, rng = shop_effects(1000, 8)
    X, y = shops(codes), effect + rng.normal(size=len(codes))
    warm = regressor(n_estimators=0, max_depth=2, warm_start=True)
    for part in [*earlier_parts, slice(None)]:
        warm.set_params(n_estimators=warm.n_estimators + 20).fit(X[part], y[part])
    # The best prediction from eight rows has the error 0.33. From four it has 0.45, and from two 0.58.
    assert (warm.predict(X) - effect).std() < 0.45


def test_warm_start_follows_classes_whose_order_by_size_changes():
    codes, effect, rng = shop_effects(600, 6)
    X, y = shops(codes), np.digitize(effect + 0.2 * rng.normal(size=len(codes)), [-0.43, 0.43])
    model = classifier(n_estimators=8, warm_start=True, class_weight={0: 1.5, 1: 1, 2: 1}).fit(X[:-50], y[:-50])
    model.set_params(n_estimators=9, class_weight={0: 1, 1: 1, 2: 1.5}).fit(X, y)
    losses = model.history_["train"]["loss"]
    assert losses[-1] == pytest.approx(losses[-2], rel=0.1)


def test_warm_starts_keep_the_unit_of_a_statistic_from_format_1():
    """Such a statistic is a mean of the target, and has no sketch."""
    X, y = grown_table()
    model = regressor(n_estimators=10, warm_start=True).fit(X, y)
    forest, schema = model.model_.forest, model.model_.schema
    (statistic,) = schema.label_features.values()
    in_other_unit = replace(statistic, values=64 * statistic.values, row_sketch=statistic.row_sketch[:0])
    nodes = forest.nodes.copy()
    nodes["threshold"][nodes["feature"] == 0] *= 64
    old = replace(model.model_, forest=replace(forest, nodes=nodes))
    old = replace(old, schema=replace(schema, label_features={0: in_other_unit}))
    model.fit_result_ = replace(model.fit_result_, model=old)
    for n_estimators in (11, 12):
        losses = model.set_params(n_estimators=n_estimators).fit(X, y).history_["train"]["loss"]
        assert losses[-1] == pytest.approx(losses[-2], rel=0.05)


@pytest.mark.parametrize(("n_old", "n_new", "rows_per_label"), [(2, 2, 50), (200, 100, 20), (400, 400, 8)])
def test_warm_start_learns_new_labels(n_old, n_new, rows_per_label, tmp_path):
    codes, effect, _ = shop_effects(n_old + n_new, rows_per_label)
    X = shops(codes)
    is_old = codes < n_old
    model = regressor(n_estimators=10, warm_start=True).fit(X[is_old], effect[is_old])
    before = model.predict(X)
    model.save(tmp_path / "model")

    model = gpuboost.load(tmp_path / "model").set_params(n_estimators=40).fit(X, effect)
    assert model.predict(X, n_estimators=10).tobytes() == before.tobytes()
    assert np.abs(model.predict(X) - effect)[~is_old].mean() < 0.15
    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").predict(X).tobytes() == model.predict(X).tobytes()


@pytest.mark.parametrize("n_labels", [0, 3, 400])
def test_warm_start_learns_a_column_that_was_empty(n_labels):
    codes, effect, rng = shop_effects(n_labels or 50, 10)
    X = shops(codes, x=rng.normal(size=len(codes)))
    if not n_labels:
        X["shop"] = effect
    model = regressor(warm_start=True, min_samples_leaf=2).fit(X.assign(shop=None), effect)
    model.set_params(n_estimators=40).fit(X[["x", "shop"]], effect)
    assert model.score(X, effect) > 0.9


# Pairs


@pytest.fixture(scope="module")
def paired():
    """Each shop sells a few products, and the target is an effect of the two together."""
    pair, effect, rng = shop_effects(600, 5)
    product = rng.integers(0, 40, 600)[pair]
    X = shops(pair % 60, product=[f"p{code}" for code in product], x=rng.normal(size=len(pair)))
    y = effect + X["x"].to_numpy() + 0.3 * rng.normal(size=len(pair))
    return X, y, fit_everywhere(regressor(n_estimators=10, max_label_pairs=3), X, y, is_costly=True)


def test_a_pair_shows_what_its_columns_do_not(paired):
    X, y, model = paired
    X_test = X.assign(x=-X["x"])
    y_test = y - 2 * X["x"]
    assert model.score(X_test, y_test) > regressor(n_estimators=10).fit(X, y).score(X_test, y_test) + 0.15
    assert set(model.tree_table()["paired_with"]) == {None, "product"}


def test_both_columns_of_a_pair_get_its_credit(paired):
    X, _, model = paired
    values = model.shap_values(X)
    assert values.sum(axis=1) + model.expected_value_ == pytest.approx(model.predict(X))
    assert (np.abs(values).mean(axis=0) > 0.2).all()
    assert (model.feature_importances_ > 0.15).all()


def test_partial_dependence_follows_a_pair(paired):
    X, _, model = paired
    grids = (["s0", "s7", "new"], X["product"][[0, 7]].tolist())
    by_shop = [model.predict(X.assign(shop=shop)).mean() for shop in grids[0]]
    by_both = [[model.predict(X.assign(shop=shop, product=each)).mean() for each in grids[1]] for shop in grids[0]]
    assert model.partial_dependence("shop", grids[0], X).values == pytest.approx(by_shop)
    assert model.partial_dependence(("shop", "product"), grids, X).values == pytest.approx(np.array(by_both))
    assert model.partial_dependence("shop", grids[0]).values == pytest.approx(by_shop, abs=0.1)
    assert model.partial_dependence(("shop", "product"), grids).values == pytest.approx(np.array(by_both), abs=0.15)


def test_a_pair_is_an_interaction(paired):
    X, y, _ = paired
    stumps = regressor(max_depth=1, max_label_pairs=3).fit(X, y)
    with pytest.raises(ValueError, match="between 'shop' and 'product'"):
        stumps.coordinate_functions()
    apart = regressor(max_label_pairs=3, interaction_cst=[["shop", "x"], ["product"]]).fit(X, y)
    assert set(apart.tree_table()["paired_with"]) == {None}


def test_a_server_can_encode_pairs_from_the_description(paired):
    X, _, model = paired
    rows = X[:20].assign(shop=["new", None, *X["shop"][:18]])
    encoded = []
    for feature in json.loads(describe_inputs(model.model_))["features"]:
        values = rows[feature["column"]].tolist()
        if "paired_with" in feature:
            values = [list(labels) for labels in zip(values, rows[feature["paired_with"]], strict=True)]
        if "numbers" in feature:
            numbers = {json.dumps(label): number for label, number in feature["numbers"]}
            values = [numbers.get(json.dumps(label), feature["other"]) for label in values]
        encoded.append(np.array(values, float))
    np.testing.assert_array_equal(np.column_stack(encoded), model.encode(rows))


def test_pairs_are_saved_and_trained_further_as_in_one_fit(paired, tmp_path):
    X, y, model = paired
    regressor(n_estimators=4, max_label_pairs=3).fit(X, y).save(tmp_path / "model")
    continued = gpuboost.load(tmp_path / "model").set_params(n_estimators=10, warm_start=True).fit(X, y)
    assert_same_outcome(outcome(model, X), outcome(continued, X))


def test_batches_give_the_same_features(paired):
    X, y, model = paired
    batches = [(X[start : start + 700], y[start : start + 700]) for start in range(0, len(y), 700)]
    streamed = regressor(n_estimators=10, max_label_pairs=3, **KERNEL_SETS["portable"]).fit_batches(batches)
    assert streamed.fingerprint_ == model.fingerprint_
    assert kinds_of_features(model)[-2:] == ["statistic", "count"]


def test_shards_give_the_same_features_though_one_has_no_rare_label():
    """The label decides most of the target, so the other columns are sampled to see how many rows to hide."""
    codes, effect, rng = shop_effects(300, 4)
    codes = np.concatenate([np.arange(5).repeat(40), codes])
    slope = rng.normal(size=300)[codes]
    X = shops(codes, x=rng.normal(size=len(codes)), till=[f"t{code}" for code in rng.integers(0, 30, len(codes))])
    y = 2 * effect[codes] + slope * X["x"].to_numpy()
    model = regressor(n_estimators=2, max_depth=2, max_label_pairs=2)
    workers = fit_on_threads(model, cut((X, y), [200, 700]), [], [0, 1, 2])
    assert [worker.fingerprint_ for worker in workers] == [model.fit(X, y).fingerprint_] * 3
    assert "statistic" in kinds_of_features(model)
