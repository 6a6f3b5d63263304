"""Time zones. Data hold their dates without one."""

import datetime as dt


def in_utc(moment: dt.datetime) -> dt.datetime:
    """`moment` without its time zone: in UTC if it had one."""
    return moment.astimezone(dt.UTC).replace(tzinfo=None) if moment.tzinfo else moment
