"""Days, and lengths of time, as people write them in settings."""

from __future__ import annotations

import calendar
import re
from datetime import date
from typing import Any

_LENGTH = re.compile(r"p?(\d{1,6}) ?(d(?:ays?)?|w(?:eeks?)?|m(?:onths?)?|y(?:ears?)?)?")
_UNITS = {"d": (1, "d"), "w": (7, "d"), "m": (1, "M"), "y": (12, "M")}


def day(value: Any, *, last: bool) -> date | None:
    """Read a day, or the first or last day of a month or a year. `..` is an open end."""
    text = value.isoformat()[:10] if isinstance(value, date) else str(value or "").strip()
    if text in ("", ".."):
        return None
    match = re.fullmatch(r"(\d{4})(?:-?(\d\d)(?:-?(\d\d))?)?", text)
    if not match:
        raise ValueError("write dates as YYYY-MM-DD, as in 2023-06-01/2023-08-31")
    year, month = int(match[1]), int(match[2] or (12 if last else 1))
    return date(year, month, int(match[3] or (calendar.monthrange(year, month)[1] if last else 1)))


def length(value: Any) -> str:
    """Write 2w as "14d", and 1Y as "12M". A bare number counts days."""
    if not (match := _LENGTH.fullmatch(str(value).strip().lower())):
        raise ValueError("write a number of days, weeks, months or years, as in 10d, 2w, 1M or 1Y")
    factor, unit = _UNITS[(match[2] or "d")[0]]
    return f"{int(match[1]) * factor}{unit}"
