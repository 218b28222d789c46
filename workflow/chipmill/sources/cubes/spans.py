"""The days that each entry of a series of cubes stands for, by its bounds or by their spacing."""

from __future__ import annotations

import calendar
import logging
from collections.abc import Collection, Mapping
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise

from chipmill.errors import InputError
from chipmill.model.calendar import When
from chipmill.model.layer import Layer
from chipmill.model.steps import SAME_PASS
from chipmill.progress import ONCE
from chipmill.sources.cubes.times import Bounds, Entry, Period

log = logging.getLogger(__name__)

_NO_TIME, _SECOND = timedelta(), timedelta(seconds=1)
_HALF_A_DAY, _DAY = timedelta(hours=12), timedelta(days=1)
_SHORTEST_DAY = timedelta(hours=18)  # from the first to the last of four times of day
_PERIOD_OF_DAYS: dict[int, Period] = {
    **dict.fromkeys(range(28, 32), "month"),
    **dict.fromkeys((365, 366), "year"),
}


def dates_of(
    entries: Collection[Entry], layer: Layer | None = None
) -> dict[Entry, tuple[When, When | None]]:
    """Return each entry's date, and the last that its bounds reach if they go beyond that.

    Entries whose bounds overlap, as in a running mean or a climatology, go by their own times.
    Only those of a `layer` may stand for a period without bounds. Raises `InputError`.
    """
    bounds = sorted({x.bounds for x in entries if x.bounds})
    gaps = sorted(later[0] - earlier[1] for earlier, later in pairwise(bounds))
    overlap = bool(gaps) and gaps[len(gaps) // 2] < _NO_TIME
    spans = {} if overlap else _of_bounds(bounds, gaps)
    rest = [x for x in entries if x.moment and x.bounds not in spans]
    moments = sorted({x.moment for x in rest if x.moment})
    period = _period_of_layer(layer, moments, {x.period for x in rest}) if layer else None
    has_hours = layer and any(b - a < _DAY for a, b in pairwise(moments))

    def dated(moment: datetime) -> When:
        if period:
            return _whole_periods(period, moment, moment)
        moment = moment.astimezone(UTC)
        # Exactly midnight would mean a date without a time of day, and these are times of day.
        is_midnight = has_hours and moment.time() == time()
        return When(moment.replace(microsecond=1) if is_midnight else moment)

    def meaning(entry: Entry) -> tuple[When, When | None]:
        if entry.bounds and entry.bounds in spans:
            return spans[entry.bounds], None
        reach = dated(entry.bounds[1]) if entry.bounds and overlap else None
        return dated(entry.moment) if entry.moment else When(), reach

    return {entry: meaning(entry) for entry in entries}


def _of_bounds(bounds: list[Bounds], gaps: list[timedelta]) -> Mapping[Bounds, When]:
    """Return the days that each pair of time bounds stands for.

    CDO ends the bounds at the time of the last input, so a regular gap between bounds belongs to
    the entry before the gap.
    """
    step = gaps[0] if gaps else _NO_TIME
    period = "day" if step == _DAY else _PERIOD_OF_DAYS.get(step.days)
    longest = max((end - start for start, end in bounds), default=_NO_TIME)
    # Months differ in length by up to a ninth.
    slack = step / 9
    is_regular = step > _NO_TIME and gaps[(len(gaps) - 1) // 2] - slack <= step <= longest + slack
    if not is_regular or (step.days > 31 and not period):
        return {(start, end): _between(start, end) for start, end in bounds if start < end}
    return {
        x: _whole_periods(period, *x) if period else _between(x[0], x[1] + step) for x in bounds
    }


def _between(start: datetime, end: datetime) -> When:
    """A span has the days that mostly lie in it, so a day from 06:00 to 06:00 counts once."""
    first, last = (start + _HALF_A_DAY - _SECOND).date(), (end - _HALF_A_DAY - _SECOND).date()
    if end - start < _SHORTEST_DAY or last < first:
        return When((start + (end - start) // 2).astimezone(UTC))
    return _covering(first, last)


def _whole_periods(period: Period, start: datetime, end: datetime) -> When:
    """Return the days, months or years from the one that holds `start` to that of `end`."""
    first, last = start.date(), end.date()
    if period == "year":
        return _covering(date(first.year, 1, 1), date(last.year, 12, 31))
    if period == "month":
        return _covering(first.replace(day=1), _last_of_month(end))
    return _covering(first, last)


def _covering(first: date, last: date) -> When:
    return When(datetime(first.year, first.month, first.day, tzinfo=UTC), (first, last))


def _period_of_layer(
    layer: Layer, moments: list[datetime], stated: set[Period | None]
) -> Period | None:
    """Return the period that the user gave, or else the one that the times leave no doubt of."""
    if not moments:
        return None
    period = _period(moments, stated)
    if layer.stated_period:
        return layer.stated_period
    if period == "year" and stated != {"year"} and moments[0].month in (1, 12):
        month = calendar.month_name[moments[0].month]
        raise InputError(
            f"its times all fall on {moments[0].day} {month} and have no bounds, so each may "
            f"stand for its year, or only for that month or day. Say which, with --layer "
            f"{layer.name}.period=year, month or day."
        )
    if period in ("month", "year"):
        log.info(
            "The times of %s have no time bounds, so each stands for its whole %s. If that is "
            "wrong, give --layer %s.period.",
            layer.name,
            period,
            layer.name,
            **ONCE,
        )
    return period


def _period(moments: list[datetime], stated: set[Period | None]) -> Period | None:
    """Tell what times without bounds stand for.

    A stated period outlives resampling, so it counts only where the spacing agrees with it.
    """
    gaps = sorted(later - earlier for earlier, later in pairwise(moments))
    if not gaps:
        return next(iter(stated)) if len(stated) == 1 else None
    if len(gaps) > 1 and gaps[len(gaps) * 3 // 4].total_seconds() <= SAME_PASS:
        raise InputError(
            f"its times are {SAME_PASS // 60} minutes apart or less, and would count as one "
            "observation. Resample the cube to longer steps."
        )
    if gaps[0] < _DAY:
        return None
    if stated == {"year"} and gaps[0].days >= 365:
        return "year"
    if stated == {"month"} and gaps[0].days >= 28:
        return "month"
    # The middle of a year is on 2 July, or on 1 July in some calendars.
    if {(x.month, x.day) for x in moments} in ({(1, 1)}, {(12, 31)}, {(7, 2)}, {(7, 1), (7, 2)}):
        return "year"
    is_centred = (
        all(14 <= x.day <= 17 for x in moments) and 28 <= gaps[0].days <= gaps[-1].days < 32
    )
    ends_months = all(x.date() == _last_of_month(x) for x in moments)
    if is_centred or ends_months or all(x.day == 1 for x in moments):
        return "month"
    # A satellite's passes differ in their time of day. Midnight in UTC is a date already.
    clocks = {x.time() for x in moments}
    if clocks == {time()}:
        return "day" if any(x.utcoffset() for x in moments) else None
    return "day" if len(clocks) == 1 and gaps[0] == _DAY else None


def _last_of_month(moment: datetime) -> date:
    return moment.date().replace(day=calendar.monthrange(moment.year, moment.month)[1])
