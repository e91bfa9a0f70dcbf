"""One column of any type as numbers or as coded labels."""

import datetime
from collections.abc import Hashable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.array_types import Array, HostArray

# Kinds. Dates, durations and times of day are seconds, so that their unit does not matter.
NUMBER = "numbers"
DATE = "dates"
ZONED_DATE = "dates with a time zone"
DURATION = "durations"
TIME = "times of day"
CATEGORY = "categories"
EMPTY = "no values"
KINDS = (NUMBER, DATE, ZONED_DATE, DURATION, TIME, CATEGORY, EMPTY)

Label = str | int | float


class Column(NamedTuple):
    kind: str
    values: Array  # numbers with NaN for missing ones; or positions in `labels`, with −1
    labels: Sequence[Label] = ()
    declared: bool = False  # its type says that it is categorical, whatever its labels look like


def is_missing(value: Any) -> bool:
    same = value == value  # NaN and NaT differ from themselves, and pandas' NA answers with itself
    return value is None or not (same is True or same is np.True_)


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64)


def in_user_units(kind: str, values: HostArray) -> HostArray:
    """Seconds as NumPy dates or durations, where the kind is one."""
    if kind not in (DATE, ZONED_DATE, DURATION):
        return values
    return np.rint(values * 1e6).astype("m8[us]" if kind == DURATION else "M8[us]")


def as_label(value: Any) -> Label:
    """Numbers, dates and durations match by value, and anything else by its text."""
    kind, number = (CATEGORY, 0.0) if isinstance(value, str) else read_scalar(value)
    if kind == NUMBER:
        return int(value) if number.is_integer() else number
    return str(value if kind == CATEGORY else in_user_units(kind, np.array(number)).item())


def seconds(values: HostArray) -> HostArray:
    """Dates and durations as float64. Whole seconds and the rest are exact apart, in any unit."""
    unit, step = np.datetime_data(values.dtype)
    per_second = {"ms": 10**3, "us": 10**6, "ns": 10**9}.get(unit, 1)
    if per_second == 1 or step != 1:
        unit = "s" if per_second == 1 else unit
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]").astype(np.int64)
    return np.where(np.isnat(values), np.nan, ticks // per_second + ticks % per_second / per_second)


def read_scalar(value: Any) -> tuple[str, float]:
    """A Python object's kind, and its number unless it is a category."""
    if is_number(value):
        return NUMBER, float(value)
    if isinstance(value, datetime.time):
        return TIME, value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
    value = getattr(value, "start_time", value)  # a pandas period
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return ZONED_DATE, read_scalar(value.astimezone(datetime.UTC).replace(tzinfo=None))[1]
    value = getattr(value, "asm8", value)  # pandas keeps nanoseconds there
    if isinstance(value, datetime.date | np.datetime64):
        return DATE, seconds(np.array([np.datetime64(value)]))[0]
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return DURATION, seconds(np.array([np.timedelta64(value)]))[0]
    return CATEGORY, np.nan


def from_levels(codes: HostArray, levels: Sequence[Any], declared: bool = False) -> Column:
    """A column from its distinct values and each row's position among them, or −1."""
    present = np.array([not is_missing(level) for level in levels] + [False])
    kept = [level for level, is_present in zip(levels, present, strict=False) if is_present]
    if not present[:-1].all():
        codes = np.where(present, np.cumsum(present) - 1, -1)[codes]
    if not kept:
        return Column(EMPTY, np.full(len(codes), np.nan, np.float32))
    if not declared and not isinstance(kept[0], str):
        kinds, numbers = zip(*map(read_scalar, kept), strict=True)
        if len(set(kinds)) == 1 and kinds[0] != CATEGORY:
            return Column(kinds[0], np.array([*numbers, np.nan])[codes])
    return Column(CATEGORY, codes, [as_label(level) for level in kept], declared)


def from_objects(name: Hashable, values: Sequence[Any]) -> Column:
    positions: dict[Any, int] = {}
    try:
        codes = np.array([positions.setdefault(value, len(positions)) for value in values], np.intp)
    except TypeError as error:
        raise TypeError(f"Column {name!r}: each argument must be a string, a number or a date ({error}).") from error
    return from_levels(codes, list(positions))


def from_numpy(name: Hashable, values: HostArray) -> Column:
    if values.dtype.kind in "biuf":
        return Column(NUMBER, values)
    if values.dtype.kind in "Mm":
        return Column(DATE if values.dtype.kind == "M" else DURATION, seconds(values))
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {name!r} has type {values.dtype}.")
    return from_objects(name, values.tolist())


def from_series(series: Any) -> Column:
    """A narwhals series. Numbers of a cuDF series stay on the GPU."""
    name, dtype, native = series.name, series.dtype, series.to_native()
    on_gpu = series.implementation.is_cudf()
    if dtype.is_nested():
        raise TypeError(f"Column {name!r} holds {dtype}: expand it into columns of numbers, text or dates.")
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        if series.implementation.is_pandas_like():
            codes, levels = native.factorize()
            codes, levels = (codes.get(), levels.to_pandas()) if on_gpu else (codes, levels)
            return from_levels(codes, list(levels), declared=dtype != nw.String)
        series = series.cast(nw.String) if dtype == nw.String else series  # Arrow cannot filter string views
        levels = series.drop_nulls().unique().to_list()
        codes = series.replace_strict(levels, range(len(levels)), default=-1, return_dtype=nw.Int32)
        return from_levels(codes.to_numpy(), levels, declared=dtype != nw.String)
    if on_gpu and (dtype.is_numeric() or dtype == nw.Boolean):
        floats = native if dtype == nw.Float32 else native.astype("float64")
        return Column(NUMBER, floats.to_cupy(na_value=np.nan))
    if dtype == nw.Int128 or (dtype == nw.Boolean and series.null_count()):
        series = series.cast(nw.Float64)
    column = from_numpy(name, series.to_numpy())
    return column._replace(kind=ZONED_DATE) if getattr(dtype, "time_zone", None) and column.kind == DATE else column
