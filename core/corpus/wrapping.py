"""Detection and unwrapping of text that was hard-wrapped at a fixed width."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from ..errors import InputError
from ..io.strings import normalize_nfc
from ..logs import get_logger

logger = get_logger(__name__)

_MIN_WIDTH = 30
_MAX_WIDTH = 200
_WINDOW_LINES = 100
_WINDOW_CHARACTERS = 2**16
_HEAD_WINDOWS = 10  # these decide how a file is read
_SKIPPED_LINES = 400  # between two later windows, which check that decision
_MAX_CONFLICT_FRACTION = 0.1
_MAX_JOINED_LINES = 100_000  # so that the limit on a document's size applies before memory runs out
_FULL_LINE_FRACTION = 0.85  # of the width; `fmt` and people break some lines early
_CJK = "\u2e80-\u9fff\uff00-\uffef"
_CJK_CHARACTER = re.compile(f"[{_CJK}]")
_FIRST_WORD = re.compile(rf"\s*([^\s{_CJK}]{{0,20}})")
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\s\"'\u2019\u201d\u00bb\u300d)\]*_]*$")
_INNER_SENTENCE_END = re.compile(r"[.!?\u061f\u0964][\"'\u201d\u00bb)]? +\w|[\u3002\uff01\uff1f]\w")


@dataclass(frozen=True)
class _Wrapping:
    width: int
    continuation_count: int  # line breaks that fall inside a sentence
    has_separators: bool  # whether blank lines separate the paragraphs


def unwrap_lines(
    lines: Iterable[str], label: object, *, is_unit_automatic: bool
) -> tuple[Iterator[str], bool]:
    """Return a text file's lines with hard-wrapped ones joined, and whether the file is wrapped.

    Raises:
        InputError: With `is_unit_automatic`, if the file's documents cannot be told apart. For a file that
            changes its layout, the iterator raises at its end.
    """
    lines = iter(lines)
    windows = [_read_window(lines) for _ in range(_HEAD_WINDOWS)]
    head = list(chain.from_iterable(windows))
    wrapping = _detect_wrapping(head)
    if is_unit_automatic:
        is_ambiguous = not wrapping.has_separators if wrapping else _is_double_spaced(head)
        if is_ambiguous:
            raise InputError(
                f"{label} is wrapped at a fixed width, but no blank lines mark its paragraphs. Pass "
                "--document file to read it as one document, or --document line if each line is one."
            )
        lines = _check_layout(windows, lines, wrapping, label)
    else:
        lines = chain(head, lines)
    if wrapping is None:
        return lines, False
    logger.debug(f"{label} is wrapped at {wrapping.width} characters; its lines are joined.")
    return _join_full_lines(lines, wrapping.width), True


def _read_window(lines: Iterator[str]) -> list[str]:
    window, character_count = [], 0
    for line in islice(lines, _WINDOW_LINES):
        window.append(line)
        if (character_count := character_count + len(line)) > _WINDOW_CHARACTERS:
            break
    return window


def _check_layout(
    head_windows: list[list[str]], lines: Iterator[str], wrapping: _Wrapping | None, label: object
) -> Iterator[str]:
    """Yield all lines. A few windows with another layout are tolerated, such as a quoted email."""
    line_count = window_count = 0
    conflicting_lines = []
    for window in chain(head_windows, iter(lambda: _read_window(lines), [])):
        window_count += bool(window)
        if _has_other_layout(window, wrapping):
            conflicting_lines.append(line_count + 1)
        yield from window
        line_count += len(window)
        if window_count > _HEAD_WINDOWS:
            yield from islice(lines, _SKIPPED_LINES)
            line_count += _SKIPPED_LINES
    if len(conflicting_lines) > _MAX_CONFLICT_FRACTION * window_count:
        raise InputError(
            f"{label} mixes text that is wrapped at a fixed width with text that is not; see line "
            f"{conflicting_lines[0]:,} onward. Pass --document paragraph or --document line."
        )


def _has_other_layout(window: list[str], wrapping: _Wrapping | None) -> bool:
    if wrapping:  # whole documents on consecutive lines would be joined into one
        unwrapped_count = sum(len(line) > 1.5 * wrapping.width or _is_sentence_end(line) for line in window)
        return unwrapped_count > 0.9 * len(window) > 10 and all(map(str.strip, window))
    detected = _detect_wrapping(window)
    return detected is not None and detected.continuation_count >= 10


def _is_double_spaced(lines: list[str]) -> bool:
    text_lines = list(filter(str.strip, lines))
    detected = _detect_wrapping(text_lines) if 2 * len(text_lines) <= len(lines) + 1 else None
    return detected is not None and detected.continuation_count >= 10


def _detect_wrapping(lines: Sequence[str]) -> _Wrapping | None:
    """Return the wrapping of `lines`, or None if they are not wrapped.

    In wrapped text, a line that stops inside a sentence is full, and the next line continues it.
    """
    if sum(length > _MAX_WIDTH for length in map(len, lines)) > len(lines) / 4:
        return None
    lines = [normalize_nfc(line.rstrip()) for line in lines]
    breaks = [pair for pair in pairwise(lines) if all(pair)]
    open_breaks = [pair for pair in breaks if not _is_sentence_end(pair[0])]
    if not open_breaks:
        return None
    lengths = sorted(len(line) for line, _ in open_breaks)
    width = lengths[int(0.95 * len(lengths))]  # a URL or a table may be wider
    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        return None
    text_lines = list(filter(None, lines))
    paragraph_count = len(text_lines) - len(breaks)
    full_breaks = [pair for pair in open_breaks if _is_full_line(*pair, width)]
    continuation_count = sum(_is_continuation(*pair) for pair in full_breaks)
    has_continuations = continuation_count >= 0.2 * len(breaks)
    if len(full_breaks) < 0.7 * len(open_breaks) or not (has_continuations or paragraph_count > 1):
        return None
    # A short line that ends a sentence, directly before more text, ends a paragraph without a blank line.
    unmarked_count = sum(_is_sentence_end(pair[0]) and not _is_full_line(*pair, width) for pair in breaks)
    has_separators = unmarked_count <= 2 * (paragraph_count - 1)
    if paragraph_count == 1:
        has_separators &= _is_sentence_end(text_lines[-1]) and len(text_lines) <= _WINDOW_LINES
    # Lines of similar length are weak evidence alone: lowercased questions or titles have them too.
    inner_end_count = sum(bool(_INNER_SENTENCE_END.search(line)) for line in text_lines)
    end_count = inner_end_count + sum(map(_is_sentence_end, text_lines))
    if has_separators:
        is_prose, min_break_count = end_count >= 0.1 * len(text_lines), 3
    else:
        is_prose, min_break_count = inner_end_count >= 0.15 * len(text_lines) and continuation_count >= 3, 10
    if (is_prose and has_continuations) or (
        len(open_breaks) >= min_break_count and _is_greedy_fill(open_breaks, width)
    ):
        return _Wrapping(width, continuation_count, has_separators)
    return None


def _is_greedy_fill(breaks: list[tuple[str, str]], width: int) -> bool:
    """Return whether the lines end exactly where a wrapping program would end them."""
    exact_count = sum(
        len(line) <= width < _get_extended_length(line, following) for line, following in breaks
    )
    # Lines that are sorted by length also pass that test, as do templated lines, which share a feature.
    lengths = [len(line) for line, _ in breaks]
    is_sorted = len(breaks) >= 10 and sorted(lengths) in (lengths, lengths[::-1])
    features = [(line.split()[0], len(line.split()), len(line)) for line, _ in breaks]
    is_uniform = any(
        max(Counter(values).values()) > 0.7 * len(breaks) for values in zip(*features, strict=True)
    )
    return width >= 50 and exact_count >= 0.8 * len(breaks) and not (is_sorted or is_uniform)


def _is_sentence_end(line: str) -> bool:
    return bool(_SENTENCE_END.search(line, len(line) - 8))


def _get_extended_length(line: str, following: str) -> int:
    """Return the length that `line` would have with the first word of `following`."""
    first_word = _FIRST_WORD.match(following)
    return len(line) + 1 + (len(first_word[1]) if first_word else 0)


def _is_full_line(line: str, following: str, width: int) -> bool:
    return len(line) <= 1.15 * width and _get_extended_length(line, following) > _FULL_LINE_FRACTION * width


def _is_continuation(line: str, following: str) -> bool:
    initial = following.lstrip()[0]
    return initial.isalpha() and (not initial.isupper() or (line.isupper() and following.isupper()))


def _join_full_lines(lines: Iterable[str], width: int) -> Iterator[str]:
    """Join wrapped lines, because byte-level tokens differ after a line break and after a space."""
    pieces: list[str] = []
    previous = ""
    for line in map(str.rstrip, lines):
        if previous and line and _get_extended_length(previous, line) > _FULL_LINE_FRACTION * width:
            text = line.lstrip()
            is_hyphenated = previous[-1] == "-" and previous[-2:-1].isalnum()
            is_unspaced = _CJK_CHARACTER.match(previous[-1]) or _CJK_CHARACTER.match(text)
            pieces.append(text if is_hyphenated or is_unspaced else f" {text}")
        else:
            if pieces:
                yield "".join(pieces)
            pieces = [line]
        if len(pieces) >= _MAX_JOINED_LINES:
            yield "".join(pieces)
            pieces, line = [], ""
        previous = line
    if pieces:
        yield "".join(pieces)
