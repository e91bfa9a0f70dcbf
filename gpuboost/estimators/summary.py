"""What `summary()` says. It reads only a fit's result, and each entry is short whatever the size of the model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from gpuboost.data.columns import EMPTY, OFFSET
from gpuboost.engine.constraints import list_directions
from gpuboost.engine.result import AUTOMATIC, DEFAULT, GIVEN, SEARCHED, FitRecord, FitResult
from gpuboost.estimators.parameters import LOSS_PREFIX
from gpuboost.explain.page import Entry, Summary, Table, short_name
from gpuboost.explain.trees import feature_importances
from gpuboost.model.model import MULTILABEL, Model
from gpuboost.version import __version__

LISTED_ITEMS = 6
LISTED_SETS = 3
LISTED_METRICS = 8
TOP_FEATURES = 10
LONGEST_BAR = 20
LONGEST_VALUE = 80
HEADING_OF_ORIGIN = {GIVEN: "Given", SEARCHED: "Searched", AUTOMATIC: "Automatic", DEFAULT: "Defaults"}
CONSTRAINTS = ("monotonic_cst", "interaction_cst")  # They have an entry of their own.


def count(number: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def list_some(texts: Iterable[str], n_items: int, limit: int = LISTED_ITEMS) -> str:
    """The first few of so many texts. The others are never made."""
    listed = ", ".join(islice(texts, limit))
    return listed if n_items <= limit else f"{listed} and {n_items - limit:,} more"


def list_names(names: Sequence[Any]) -> str:
    return list_some(map(short_name, names), len(names))


def format_value(value: Any) -> str:
    """A parameter. It reads the same after a file has turned its lists and arrays into tuples."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))  # It keeps its point, since 1.0 may be a share where 1 is a count.
    if isinstance(value, Mapping):
        pairs = (f"{format_value(key)}: {format_value(item)}" for key, item in value.items())
        return f"{{{list_some(pairs, len(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{list_some(map(format_value, value), len(value))}]"
    return short_name(value)


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{short_name(name)}={short_name(format_value(each), LONGEST_VALUE)}" for name, each in values.items()
    )


def format_metric(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.5g}"


def describe_task(model: Model) -> str:
    names = f": {list_names(model.output_names)}" if model.output_names else ""
    if model.classes is not None:
        return f"classification into {len(model.classes):,} classes: {list_names(model.class_labels)}"
    if model.task == MULTILABEL:
        return f"multi-label classification with {model.n_outputs:,} labels{names}"
    if model.n_outputs > 1 and not model.link.shares_target:
        return f"{model.task} of {model.n_outputs:,} targets{names}"
    if model.link.has_spread:
        return f"{model.task} of a mean and a standard deviation"
    if model.task == "survival":
        return f"survival, with {count(model.baseline.shape[1], 'distinct event time')}"
    return short_name(model.task)


def describe_loss(model: Model) -> str:
    # A user's loss is known by a digest of its formulas, which would tell a reader nothing.
    parameters = {name: value for name, value in model.loss_parameters.items() if name != "derivatives"}
    name = short_name(model.loss_name) + (f" ({format_values(parameters)})" if parameters else "")
    is_softmax = model.classes is not None and model.link.name == "logit" and model.n_outputs > 1
    if is_softmax:
        return f"{name}, with a softmax"
    return f"{name}, with a {model.link.name} link" if model.link.name in ("log", "logit") else name


def describe_rows(model: Model, record: FitRecord) -> str:
    parts = [
        count(n_rows, f"{part} row")
        for part, n_rows in zip(("training", "validation"), record.row_counts, strict=False)
    ]
    facts = [" and ".join(parts) or "not recorded"]
    if model.forest.weight_sums is not None:
        facts.append("weighted")
    if model.schema.offset_column is not None:
        facts.append(f"with the offset in {short_name(model.schema.titles[model.schema.offset_column])}")
    elif model.has_offset:
        facts.append("with an offset")
    if model.has_censoring:
        facts.append("with censoring")
    return ", ".join(facts)


def describe_columns(model: Model) -> str:
    kinds = Counter(model.schema.kinds)
    words = {EMPTY: "without values", OFFSET: "offset"}
    by_kind = ", ".join(f"{number:,} {words.get(kind, f'of {kind}')}" for kind, number in kinds.most_common())
    return f"{count(kinds.total(), 'column')}: {by_kind}"


def describe_trees(result: FitResult) -> str:
    forest = result.model.forest
    size = count(forest.n_trees, "tree")
    if forest.n_outputs > 1:
        size += f" ({forest.n_rounds:,} for each output)"
    n_leaves = (len(forest.nodes) + forest.n_trees) // 2  # Each tree has one leaf more than it has splits.
    size += f" with {count(n_leaves, 'leaf', 'leaves')}, of depth up to {forest.max_depth}"
    n_run = max((len(values) for curves in result.history.values() for values in curves.values()), default=0)
    if n_run > forest.n_rounds:
        size += f"; the best {forest.n_rounds:,} of {n_run:,} rounds were kept"
    return size


def describe_search(result: FitResult, record: FitRecord) -> str:
    facts = []
    if record.n_candidates:
        facts.append(f"{count(record.n_candidates, 'candidate')} on {count(record.n_folds, 'fold')}")
    if result.members:
        weights = list_some((format_value(member.get("weight")) for member in result.members), len(result.members))
        facts.append(f"{len(result.members)} models were combined with the weights {weights}")
        facts.append("the parameters are the first one's")
    return "; ".join(facts)


def parameter_entries(result: FitResult, record: FitRecord) -> Iterator[Entry]:
    values = {name: value for name, value in result.parameters.items() if name not in CONSTRAINTS}
    values["loss"] = result.model.loss_name  # These have an origin only if a search has varied them.
    values |= {LOSS_PREFIX + name: value for name, value in result.model.loss_parameters.items()}
    for origin, heading in HEADING_OF_ORIGIN.items():
        own = {name: value for name, value in values.items() if record.origins.get(name) == origin}
        if origin == GIVEN and record.class_weight is not None:
            own["class_weight"] = record.class_weight
        yield Entry(heading, format_values(own))


def tabulate_metrics(result: FitResult) -> Table | str:
    """Those of the last round that was kept."""
    last_round = result.model.forest.n_rounds - 1
    parts = list(islice(result.history, 2))
    if not parts or last_round < 0:
        return ""
    names = list(result.history[parts[0]])
    rows = [["", *map(short_name, parts)]]
    for name in names[:LISTED_METRICS]:
        curves = [result.history[part].get(name) for part in parts]
        rows.append([short_name(name), *("-" if each is None else format_metric(each[last_round]) for each in curves)])
    if len(names) > LISTED_METRICS:
        rows.append([f"and {len(names) - LISTED_METRICS:,} more", *[""] * len(parts)])
    return Table(rows)


def describe_best_score(result: FitResult, record: FitRecord) -> str:
    if result.best_score is None or "train" not in result.history:
        return ""
    metric = short_name(next(iter(result.history["train"])))
    if "validation" in result.history:
        rows = "the validation rows"
    else:
        rows = "the search's held-out rows" if record.n_candidates else "the trial's held-out rows"
    return f"{format_metric(result.best_score)}: {metric} on {rows}, signed so that higher is better"


def describe_out_of_bag_score(result: FitResult) -> str:
    if result.out_of_bag_score is None:
        return ""
    metric = "R squared" if result.model.task == "regression" else "accuracy"
    return f"{metric} {format_metric(result.out_of_bag_score)}"


def describe_calibration(model: Model) -> str:
    if model.calibration is None or not model.is_calibrated:
        return ""
    per_mille = math.floor(1000 * model.calibration.highest_coverage)
    text = f"calibrated on held-out rows, for a coverage of up to {per_mille / 1000:.1%}"
    if per_mille <= 0:
        text = "unbounded, since too few held-out rows have a target"
    if not model.is_shifted:
        return text
    shifts = model.calibration.shifts
    if model.link.has_spread:
        return f"{text}; the standard deviation is multiplied by {math.exp(shifts[1]):.3g}"
    return f"{text}; the quantiles are shifted by {format_value(shifts)}"


def describe_constraints(result: FitResult) -> str:
    schema = result.model.schema
    titles = schema.titles
    facts = []
    directions = list(list_directions(result.parameters.get("monotonic_cst"), schema))
    for sign, verb in ((1, "rises"), (-1, "falls")):
        names = [titles[column] for column, direction in directions if direction == sign]
        if names:
            facts.append(f"{verb} with {list_names(names)}")
    sets = result.parameters.get("interaction_cst")
    if sets is not None and len(sets):
        columns = (sorted(map(schema.find, keys)) for keys in sets)
        texts = (f"({list_some((short_name(titles[each]) for each in own), len(own), LISTED_SETS)})" for own in columns)
        facts.append(f"interactions only within {list_some(texts, len(sets), LISTED_SETS)}, or the other columns")
    return "; ".join(facts) or "none"


def tabulate_features(model: Model) -> Table | str:
    shares = feature_importances(model)
    used = np.flatnonzero(shares > 0)
    if not len(used):
        return "none: no tree has a split"
    top = used[np.argsort(-shares[used], kind="stable")][:TOP_FEATURES]
    titles = model.schema.titles
    rows = [["column", "gain", ""]]
    for column in top.tolist():
        bar = "#" * round(LONGEST_BAR * shares[column] / shares[top[0]])
        rows.append([short_name(titles[column]), f"{shares[column]:5.1%}", bar])
    if len(used) > len(top):
        rest = math.fsum(np.delete(shares, top))
        rows.append([f"and {len(used) - len(top):,} more", f"{rest:5.1%}", ""])
    return Table(rows)


def describe_version(result: FitResult, record: FitRecord) -> str:
    """Another version may fit another model to the same data, so the one that counts is the one that fitted it."""
    fitter = f"gpuboost {short_name(record.version)}" if record.version else "an earlier gpuboost"
    text = f"{fitter}, on {short_name(result.device)} with the {short_name(result.kernels)} kernels"
    return text if record.version == __version__ else f"{text}; read by gpuboost {__version__}"


def summarize(title: str, result: FitResult, record: FitRecord) -> Summary:
    """An entry with nothing to say is left out."""
    model = result.model
    entries = [
        Entry("Task", describe_task(model)),
        Entry("Loss", describe_loss(model)),
        Entry("Rows", describe_rows(model, record)),
        Entry("Columns", describe_columns(model)),
        Entry("Trees", describe_trees(result)),
        Entry("Search", describe_search(result, record)),
        *parameter_entries(result, record),
        Entry("Constraints", describe_constraints(result)),
        Entry("Metrics", tabulate_metrics(result)),
        Entry("Best score", describe_best_score(result, record)),
        Entry("Out of bag", describe_out_of_bag_score(result)),
        Entry("Intervals", describe_calibration(model)),
        Entry("Top features", tabulate_features(model)),
        Entry("Fingerprint", model.fingerprint),
        Entry("Fitted by", describe_version(result, record)),
    ]
    return Summary(title, tuple(entry for entry in entries if entry.content))
