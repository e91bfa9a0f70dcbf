"""Numbers, dates and times that are written as text.

The loose patterns tell that text is one of those, however people and spreadsheets write it. The readers take only the
forms that mean the same everywhere: "01/02/2020" and "1,500" do not.
"""

import datetime
import re
from decimal import Decimal
from typing import NamedTuple

from gpuboost.data.columns import DATE, DURATION, NUMBER, TIME, ZONED_DATE

MISSING_VALUE_TEXTS = {
    "",
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "inf",
    "-inf",
}
TEXT_LENGTH_LIMIT = 64  # No number or date is this long, and the patterns can be slow on long text.

NUMBER_TEXT = re.compile(
    r"""
    [\s(+\-−$€£¥]*          # a sign, a currency, or an accountant's bracket
    (?=[.,]?\d)[\d.,'’\s]+  # digits, with any separators
    ([eE][+-]?\d+)?         # an exponent
    [\s)%$€£¥]*             # a unit, or the closing bracket
    """,  # noqa: RUF001
    re.VERBOSE,
)

# The parts of the next two patterns.
MONTH = r"""( jan(uary)? | feb(ruary)? | mar(ch)? | apr(il)? | may | june? | july? | aug(ust)? | sep(t|tember)?
    | oct(ober)? | nov(ember)? | dec(ember)? ) \.?"""
WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun) [a-z]{0,6} [.,\s]+"
DAY = r"\d\d? (st|nd|rd|th)?"
YEAR = r"'? \d\d (\d\d)?"
GAP = r"[-/.,\s]"
ZONE = r"( z | utc | (?-i: [A-Z]{1,3}T ) | [+-]\d\d(:?\d\d)? )"
CLOCK = r"( \d\d?:[0-5]\d (:[0-5]\d ([.,]\d+)?)? (\s* [ap]\.?m\.?)? | \d\d? (\.[0-5]\d)? \s* [ap]\.?m\.? )"

DATE_TEXT = re.compile(
    rf"""
    \s* ({WEEKDAY})?
    ( \d\d\d\d [-/.] \d\d? [-/.] \d\d?                       # 2024-03-01
    | \d\d? [-/.] \d\d? [-/.] {YEAR}                         # 1/3/24
    | (19|20)\d\d [-/] (0[1-9]|1[0-2])                       # 2024-03
    | (0?[1-9]|1[0-2]) [-/] (19|20)\d\d                      # 03/2024
    | (19|20)\d{{6}} T \d{{4}} .*                            # 20240301T173000
    | {DAY} {GAP}* (of\s)? {MONTH} ({GAP}* {YEAR})?          # 1 March 2024, 01MAR24, 1st of March
    | {MONTH} {GAP}+ {DAY} ({GAP}+ {YEAR})?                  # March 1st, 2024
    | {MONTH} {GAP}* ('? | 19 | 20) \d\d                     # March 2024, Mar'24, MAR24
    | \d\d\d\d {GAP}* {MONTH} ({GAP}* {DAY})? )              # 2024-Mar-01
    ( [-,:T\s]+ (at\s)? (\d\d?:\d\d | {CLOCK}) .* )? \s*     # a time of day, and whatever follows it
    """,
    re.VERBOSE | re.IGNORECASE,
)
TIME_TEXT = re.compile(rf"\s* {CLOCK} (\s* {ZONE})? \s*", re.VERBOSE | re.IGNORECASE)
DURATION_TEXT = re.compile(r"\s* (-?\d+ \s days?,? \s \+?)? \d+:[0-5]\d (:[0-5]\d)? (\.\d+)? \s*", re.VERBOSE)

# Some text fits two of these, and then the first says more.
PATTERN_OF_KIND = {DATE: DATE_TEXT, TIME: TIME_TEXT, DURATION: DURATION_TEXT, NUMBER: NUMBER_TEXT}

PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", re.ASCII)
NUMBER_OF_WORD = {"false": 0, "true": 1}
ISO_MONTH = re.compile(r"\d{4}-\d\d", re.ASCII)
ISO_DATE = re.compile(
    r"""
    ( \d{4}-\d\d-\d\d | \d{8} )          # the day
    (?: ([T\ ][\d:]+) (?:[.,](\d+))?     # a time of day, a fraction of a second,
        \ ? (Z | UTC | [+-][\d:]+)? )?   # and a time zone
    """,
    re.VERBOSE | re.ASCII,
)
WHOLE_DAYS = re.compile(r"-?\d+ days?", re.ASCII)  # pandas writes durations so if none has a part of a day.
# A time of day, or a duration as Python and pandas write it.
ISO_CLOCK = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.(\d+))?)?", re.ASCII)
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
SECOND = datetime.timedelta(seconds=1)


class Time(NamedTuple):
    """A date or a time, as a `Column` would hold it. Text cannot tell a duration from a time of day: both are TIME."""

    kind: str  # DATE, ZONED_DATE or TIME
    seconds: float


def read_number(text: str) -> int | float | None:
    """The number or the truth value that text stands for, if any. A whole number keeps all its digits."""
    text = text.strip()
    if len(text) >= TEXT_LENGTH_LIMIT or not PLAIN_NUMBER.fullmatch(text):
        return NUMBER_OF_WORD.get(text.lower())
    if text.isdigit():
        return int(text)
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else float(number)


def read_time(text: str) -> Time | None:
    """The date or the time that ISO 8601 text stands for, if any."""
    text = text.strip()
    if len(text) >= TEXT_LENGTH_LIMIT:
        return None
    if clock := ISO_CLOCK.fullmatch(text):
        days, hours, minutes, seconds, digits = clock.groups("0")
        whole_seconds = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
        return Time(TIME, whole_seconds + fraction_of(digits))
    if date := ISO_DATE.fullmatch(text):
        return read_date(*date.groups(""))
    if ISO_MONTH.fullmatch(text):  # It counts as its first moment, as a period does.
        return read_date(f"{text}-01")
    if WHOLE_DAYS.fullmatch(text):
        return read_time(f"{text} 00:00")
    return None


def read_date(day: str, clock: str = "", digits: str = "", zone: str = "") -> Time | None:
    """`digits` are those of a fraction of a second, which Python would cut off after six."""
    try:
        moment = datetime.datetime.fromisoformat(day + clock + zone.replace("UTC", "Z"))
    except ValueError:  # There is no such day or hour.
        return None
    whole_seconds = ((moment if zone else moment.replace(tzinfo=datetime.UTC)) - EPOCH) // SECOND
    return Time(ZONED_DATE if zone else DATE, whole_seconds + fraction_of(digits or "0"))


def fraction_of(digits: str) -> float:
    return int(digits) / 10 ** len(digits)


def read_value(text: str) -> int | float | Time | None:
    """Whichever of those the text stands for, if any."""
    number = read_number(text)
    return read_time(text) if number is None else number


def looks_like(kind: str, text: str) -> bool:
    """Whether text is a value of one of the kinds in PATTERN_OF_KIND, in any form."""
    return len(text) < TEXT_LENGTH_LIMIT and PATTERN_OF_KIND[kind].fullmatch(text) is not None


def is_missing_text(text: str) -> bool:
    return text.strip().lower() in MISSING_VALUE_TEXTS
