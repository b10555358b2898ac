"""The `factlab` logger, which writes messages to standard error."""

import logging
import sys

_LIBRARY_LOGGER = logging.getLogger("factlab")


def escape_unprintable(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not interpret them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += logging.Formatter().formatException(record.exc_info).splitlines()
        print(*map(escape_unprintable, lines), sep="\n", file=sys.stderr)


def get_logger(module_name: str) -> logging.Logger:
    """Return a module's logger. Importing this module has configured its parent, `factlab`."""
    return logging.getLogger(module_name)


def set_verbose(verbose: bool) -> None:
    _LIBRARY_LOGGER.setLevel(logging.DEBUG if verbose else logging.INFO)


_LIBRARY_LOGGER.addHandler(_StderrHandler())
_LIBRARY_LOGGER.propagate = False  # a handler on the root logger would print each message again
if not _LIBRARY_LOGGER.level:
    set_verbose(False)
