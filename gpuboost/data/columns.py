"""Reading one of the user's columns, from any library and of any type.

The result is a `Column`, in one of two forms. Numbers, dates, durations and times of day are an array of numbers with
NaN for missing values; all but the first count in seconds, so that their unit does not matter. Categories are a list of
labels and each row's position in that list.

A "level" here is a distinct value as the user gave it. A "label" is a level in the plain form that a model remembers:
a number, or else text. Dates, durations and times of day are text that `text.py` reads back.
"""

import datetime
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.integers import FLOAT_INTEGER_LIMIT, may_be_rounded
from gpuboost.exact.reductions import any_true
from gpuboost.kernels.arrays import device_of, to_host

# The kinds of column. These strings appear in error messages, and are stored in model files.
NUMBER = "numbers"
DATE = "dates"
ZONED_DATE = "dates with a time zone"
DURATION = "durations"
TIME = "times of day"
CATEGORY = "categories"
EMPTY = "no values"
OFFSET = "the offset"  # Only a model's column can be of this kind: the one that `offset_column` names.
KINDS = (NUMBER, DATE, ZONED_DATE, DURATION, TIME, CATEGORY, EMPTY, OFFSET)

MISSING_CODE = -1  # As an index it picks the last entry, so a table that is looked up by code ends with one for it.
REAL_DTYPE_KINDS = "biuf"  # NumPy's letters for booleans, signed and unsigned integers, and floats
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
WIDE_INTEGERS = (nw.Int128, nw.UInt128)
FIRST_LOOK_ROWS = 64  # Mostly one of a column's first rows has a value, which saves looking through the others.

Label = str | int | float


class Column(NamedTuple):
    """One column of a table.

    For the kind CATEGORY, `values` has each row's position in `labels`, or MISSING_CODE, on the host. For the other
    kinds it has numbers, with NaN for missing ones, and may be on a device.
    """

    kind: str
    values: Array  # [row]
    labels: Sequence[Label] = ()
    is_declared: bool = False  # Its type or the user says that it is categorical, whatever its labels look like.
    # If `values` may be rounded integers, this reads the column again as categories, with all their digits.
    read_exactly: Callable[[], "Column"] | None = None

    def has_values(self) -> bool:
        """Whether any row is not missing."""
        if self.kind == CATEGORY:
            return bool((self.values >= 0).any())
        if isinstance(self.values, np.ndarray) and not np.isnan(self.values[:FIRST_LOOK_ROWS]).all():
            return True
        with device_of(self.values):
            is_not_nan = self.values == self.values
            return any_true(is_not_nan)

    def as_categories(self) -> "Column":
        """The column with each distinct value as a label."""
        if self.kind in (CATEGORY, EMPTY):
            return self._replace(is_declared=True)
        numbers, codes = np.unique(to_host(self.values), return_inverse=True)
        if self.read_exactly is not None and may_be_rounded(numbers):
            return self.read_exactly()
        if self.kind == NUMBER:
            return from_levels(codes, numbers.tolist(), is_declared=True)
        levels = [None if np.isnan(seconds) else time_label(self.kind, seconds) for seconds in numbers.tolist()]
        return from_levels(codes, levels, is_declared=True)


def to_seconds(values: HostArray) -> HostArray:
    """NumPy dates or durations as float64 seconds, with NaN for NaT."""
    unit, _ = np.datetime_data(values.dtype)
    if unit not in TICKS_PER_SECOND:
        unit = "s"
    ticks_per_second = TICKS_PER_SECOND[unit]
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]").astype(np.int64)
    # A date's count of nanoseconds does not fit a float64. Its two parts do, so every unit gives the same float.
    whole_seconds = ticks // ticks_per_second
    fraction = ticks % ticks_per_second / ticks_per_second
    return np.where(np.isnat(values), np.nan, whole_seconds + fraction)


def in_user_units(kind: str, values: HostArray) -> HostArray:
    """A column's numbers as NumPy dates or durations, to the microsecond, if it holds those. Otherwise unchanged."""
    if kind in (DATE, ZONED_DATE):
        dtype = "datetime64[us]"
    elif kind == DURATION:
        dtype = "timedelta64[us]"
    else:
        return values
    microseconds = np.rint(values * 1e6)
    return microseconds.astype(dtype)


def is_missing(value: object) -> bool:
    if value is None:
        return True
    # NaN and NaT differ from themselves. For pandas' NA the comparison gives NA, which has no truth value.
    equals_itself: object = value == value
    return equals_itself is not True and equals_itself is not np.True_


def is_number(value: object) -> bool:
    # NumPy counts its durations among the integers.
    return isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64)


def read_scalar(value: Any) -> tuple[str, float]:
    """The kind of one Python object, and its number, which is NaN for a category."""
    if is_number(value):
        return NUMBER, float(value)
    if isinstance(value, datetime.time):
        whole_seconds = value.hour * 3600 + value.minute * 60 + value.second
        return TIME, whole_seconds + value.microsecond / 1e6

    value = getattr(value, "start_time", value)  # A pandas period counts as its first moment.
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        in_utc = value.astimezone(datetime.UTC).replace(tzinfo=None)
        _, seconds = read_scalar(in_utc)
        return ZONED_DATE, seconds

    value = getattr(value, "asm8", value)  # This is the NumPy form of a pandas scalar, which keeps its nanoseconds.
    if isinstance(value, datetime.date | np.datetime64):
        dates = np.array([np.datetime64(value)])
        return DATE, to_seconds(dates)[0]
    if isinstance(value, datetime.timedelta | np.timedelta64):
        durations = np.array([np.timedelta64(value)])
        return DURATION, to_seconds(durations)[0]
    return CATEGORY, np.nan


def time_label(kind: str, seconds: float) -> str:
    """The label of a date, a duration or a time of day. An instant's is in UTC, and says so."""
    if kind == DURATION:
        return str(in_user_units(DURATION, np.array(seconds)).item())
    moment = in_user_units(DATE, np.array(seconds)).item()
    if not isinstance(moment, datetime.datetime):  # It is beyond Python's years, and NumPy gives its microseconds.
        return str(moment)
    if kind == TIME:
        return moment.time().isoformat()
    return moment.replace(tzinfo=datetime.UTC if kind == ZONED_DATE else None).isoformat()


def as_label(level: Any) -> Label:
    """The label of a level. Numbers, dates and durations of equal value get one label; all else goes by its text."""
    if isinstance(level, str):
        return str(level)
    if type(level) is int:
        return level
    kind, number = read_scalar(level)
    if kind == CATEGORY:
        return str(level)
    if kind != NUMBER:
        return time_label(kind, number)
    # A large float may be a rounded integer. It stays a float, so that matching.py can allow for that.
    is_large_float = isinstance(level, float | np.floating) and abs(number) >= FLOAT_INTEGER_LIMIT
    if number.is_integer() and not is_large_float:
        return int(level)  # `number` has lost the last digits of an integer above 2⁵³.
    return number


def drop_missing_levels(codes: HostArray, levels: Sequence[object]) -> tuple[HostArray, Sequence[object]]:
    """Remove levels such as None and NaN, give their rows MISSING_CODE, and renumber the others."""
    is_present = [not is_missing(level) for level in levels]
    if all(is_present):
        return codes, levels
    present_positions = np.flatnonzero(is_present)
    new_code = np.full(len(levels) + 1, MISSING_CODE)
    new_code[present_positions] = np.arange(len(present_positions))
    present_levels = [levels[position] for position in present_positions.tolist()]
    return new_code[codes], present_levels


def from_levels(codes: HostArray, levels: Sequence[object], is_declared: bool = False) -> Column:
    """A column from its distinct values and each row's position among them, or MISSING_CODE.

    Unless it is declared categorical, a column whose levels are all numbers, or all dates, and so on, gets that kind.
    """
    codes, levels = drop_missing_levels(codes, levels)
    if not levels:
        return Column(EMPTY, np.full(len(codes), np.nan, np.float32))

    may_be_numeric = not is_declared and not isinstance(levels[0], str)
    if may_be_numeric:
        kinds, numbers = zip(*map(read_scalar, levels), strict=True)
        is_of_one_kind = len(set(kinds)) == 1
        if is_of_one_kind and kinds[0] != CATEGORY:
            number_of_code = np.array([*numbers, np.nan])
            read_exactly = partial(from_levels, codes, levels, is_declared=True) if kinds[0] == NUMBER else None
            return Column(kinds[0], number_of_code[codes], read_exactly=read_exactly)

    labels = [as_label(level) for level in levels]
    return Column(CATEGORY, codes, labels, is_declared)


def from_objects(name: Hashable, values: Sequence[object]) -> Column:
    """A column from Python objects. The name is for error messages."""
    code_of_level: dict[object, int] = {}
    try:
        # A value that has not been seen before gets the next code.
        codes = [code_of_level.setdefault(value, len(code_of_level)) for value in values]
    except TypeError as error:
        raise TypeError(f"Column {name!r}: each argument must be a string, a number or a date ({error}).") from error
    return from_levels(np.array(codes, np.intp), list(code_of_level))


def from_numpy(name: Hashable, values: HostArray) -> Column:
    """A column from a 1-D array of any type. Numbers are not copied."""
    dtype_kind = values.dtype.kind
    if dtype_kind in REAL_DTYPE_KINDS:
        return Column(NUMBER, values)
    if dtype_kind == "M":
        return Column(DATE, to_seconds(values))
    if dtype_kind == "m":
        return Column(DURATION, to_seconds(values))
    if dtype_kind == "c":
        raise ValueError(f"Complex data not supported: column {name!r} has type {values.dtype}.")
    return from_objects(name, values.tolist())


def from_series(series: nw.Series[Any]) -> Column:
    """A column from a series of pandas, Polars, Arrow or cuDF. The numbers of a cuDF series stay on the GPU."""
    name = series.name
    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"Column {name!r} holds {dtype}: expand it into columns of numbers, text or dates.")

    if dtype in (nw.String, nw.Categorical, nw.Enum):
        is_text = dtype == nw.String
        codes, levels = factorize(series, is_text)
        return from_levels(codes, levels, is_declared=not is_text)

    # Integers become floats below if some are missing, or if they are wider than NumPy's or on a GPU.
    read_exactly = partial(integers_as_categories, series) if dtype.is_integer() else None
    if series.implementation.is_cudf() and (dtype.is_numeric() or dtype == nw.Boolean):
        on_gpu = series.to_native()
        if dtype != nw.Float32:
            on_gpu = on_gpu.astype("float64")
        return Column(NUMBER, on_gpu.to_cupy(na_value=np.nan), read_exactly=read_exactly)

    has_no_numpy_type = dtype in WIDE_INTEGERS or (dtype == nw.Boolean and series.null_count() > 0)
    if has_no_numpy_type:
        series = series.cast(nw.Float64)
    column = from_numpy(name, series.to_numpy())
    # NumPy's dates have no time zone, so only the series' type tells that these are instants.
    if column.kind == DATE and getattr(dtype, "time_zone", None):
        return column._replace(kind=ZONED_DATE)
    return column if read_exactly is None else column._replace(read_exactly=read_exactly)


def integers_as_categories(series: nw.Series[Any]) -> Column:
    """A series of integers, of which some may be missing, with each distinct one as a label."""
    present = series.drop_nulls()
    integers = np.array(present.to_list(), object) if series.dtype in WIDE_INTEGERS else present.to_numpy()
    levels, present_codes = np.unique(integers, return_inverse=True)
    codes = np.full(len(series), MISSING_CODE)
    codes[~series.is_null().to_numpy()] = present_codes
    return from_levels(codes, levels.tolist(), is_declared=True)


def factorize(series: nw.Series[Any], is_text: bool) -> tuple[HostArray, list[object]]:
    """Each row's code, on the host, and the levels of a series of text or categories."""
    if series.implementation.is_pandas_like():
        codes, index = series.to_native().factorize()
        if series.implementation.is_cudf():
            return codes.get(), list(index.to_pandas())
        return codes, index.tolist()

    if series.implementation.is_pyarrow() and not is_text:
        # Arrow would guess the type of the levels below, and its guess cannot hold all unsigned integers.
        encoded = series.to_native().unify_dictionaries().combine_chunks()
        used = encoded.indices.dictionary_encode()  # This leaves out the levels that no row has.
        return used.indices.fill_null(MISSING_CODE).to_numpy(), encoded.dictionary.take(used.dictionary).to_pylist()

    if is_text:
        series = series.cast(nw.String)  # Arrow cannot filter string views, and this makes plain strings of them.
    levels = series.drop_nulls().unique().to_list()
    if not levels:  # Arrow cannot tell the type of an empty list.
        return np.full(len(series), MISSING_CODE), levels
    coded = series.replace_strict(levels, range(len(levels)), default=MISSING_CODE, return_dtype=nw.Int32)
    return coded.to_numpy(), levels
