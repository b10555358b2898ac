"""Excel's common number and date formats, as an English installation displays them."""

import re
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905

# Quoted or escaped text, a currency symbol, padding, a font color, an English locale, or punctuation.
_LITERAL = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]+)[^\]]*\]|[_*].|\[[a-z]{3,}\]|\[\$-0?[48]09\]'
    r"|(?P<punctuation>[-+/(): $€£¥])",
    re.IGNORECASE,
)
_NUMBER_FIELD = re.compile(r"(?P<integer>#[#,]*0*|0+)(?<!,)(?:\.(?P<fraction>0+#*|#+))?|%")
_DATE_FIELD = re.compile(r"am/pm|y{4}|yy|m{1,4}(?!m)|d{1,4}|hh?|ss?|[.,]", re.IGNORECASE)


def apply_number_format(value: Any, number_format: str) -> str | None:
    """Return `value` as `number_format` displays it, or None if that format is not supported."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = number_format.split(";")  # for positive numbers, negative ones and zero
    if isinstance(value, date | time):
        return _format_date(value, sections[0])
    if not isinstance(value, int | float):
        return None
    if number_format.lower() in ("general", "@"):
        return f"{value:.15g}"
    if value < 0 and len(sections) > 1:
        return _format_number(-value, sections[1])
    return _format_number(value, sections[2 if value == 0 and len(sections) > 2 else 0])


def _split_fields(section: str, field_pattern: re.Pattern[str]) -> list[str | re.Match[str]] | None:
    """Return the literal texts and the matches of `field_pattern`, or None if `section` has anything else."""
    parts: list[str | re.Match[str]] = []
    position = 0
    while position < len(section):
        if match := field_pattern.match(section, position):
            parts.append(match)
        elif match := _LITERAL.match(section, position):
            parts.append(match[match.lastgroup] if match.lastgroup else "")
        else:
            return None
        position = match.end()
    return parts


def _format_number(value: float, section: str) -> str | None:
    parts = _split_fields(section, _NUMBER_FIELD) or []
    fields = [part for part in parts if not isinstance(part, str)]
    digit_fields = [field for field in fields if field["integer"]]
    if len(digit_fields) != 1:
        return None
    integer_format, fraction_format = digit_fields[0]["integer"], digit_fields[0]["fraction"] or ""
    number = Decimal(f"{abs(value):.15g}") * 100 ** (len(fields) - 1)  # the other fields are percent signs
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(number, f"{',' if ',' in integer_format else ''}.{len(fraction_format)}f")
    integer, point, fraction = digits.partition(".")
    digits = integer.lstrip("0").zfill(integer_format.count("0")) + point
    digits += fraction.rstrip("0").ljust(fraction_format.count("0"), "0")
    texts = (part if isinstance(part, str) else digits if part["integer"] else "%" for part in parts)
    return ("-" if value < 0 else "") + "".join(texts).strip()


def _format_date(value: date | time, section: str) -> str | None:
    if not (parts := _split_fields(section, _DATE_FIELD)):
        return None
    codes = [part[0].lower() for part in parts if not isinstance(part, str)]
    clock = value if isinstance(value, datetime | time) else time()
    hour = (clock.hour % 12 or 12) if "am/pm" in codes else clock.hour
    numbers = {"h": hour, "n": clock.minute, "s": clock.second}
    texts = {"am/pm": "PM" if clock.hour >= 12 else "AM", ".": ".", ",": ","}
    if isinstance(value, date):
        numbers |= {"m": value.month, "d": value.day, "y": value.year % 100}
        month, weekday = _MONTHS[value.month - 1], _WEEKDAYS[value.weekday()]
        texts |= {
            "yyyy": str(value.year),
            "mmm": month[:3],
            "mmmm": month,
            "ddd": weekday[:3],
            "dddd": weekday,
        }
    texts |= {code * width: f"{number:0{width}}" for code, number in numbers.items() for width in (1, 2)}

    # `m` means minutes after an hour or before a second.
    field_indices = [index for index, code in enumerate(codes) if code.isalpha()]
    letters = "".join(codes[index][0] for index in field_indices)
    for match in re.finditer("(?<=h)m|m(?=s)", letters):
        codes[field_indices[match.start()]] = codes[field_indices[match.start()]].replace("m", "n")
    if not texts.keys() >= set(codes):
        return None
    field_texts = map(texts.__getitem__, codes)
    return "".join(part if isinstance(part, str) else next(field_texts) for part in parts).strip()
