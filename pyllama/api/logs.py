"""Passes the library's log to a callback, for programs that do not use `logging` themselves."""

import logging
from collections.abc import Callable
from typing import Any

from pyllama.errors import ArgumentError
from pyllama.runtime import constants as c

LogCallback = Callable[[int, str, Any], None]

_LEVELS = {
    logging.ERROR: c.GGML_LOG_LEVEL_ERROR,
    logging.WARNING: c.GGML_LOG_LEVEL_WARN,
    logging.INFO: c.GGML_LOG_LEVEL_INFO,
}
_logger = logging.getLogger("pyllama")


class _Relay(logging.Handler):
    def __init__(self, callback: LogCallback, user_data: Any) -> None:
        super().__init__()
        self.callback, self.user_data = callback, user_data
        self.replaced_settings = _logger.level, _logger.propagate

    def emit(self, record: logging.LogRecord) -> None:
        level = next((ours for least, ours in _LEVELS.items() if record.levelno >= least), c.GGML_LOG_LEVEL_DEBUG)
        self.callback(level, f"{record.getMessage()}\n", self.user_data)


def _relay() -> _Relay | None:
    return next((handler for handler in _logger.handlers if isinstance(handler, _Relay)), None)


def llama_log_set(log_callback: LogCallback | None, user_data: Any) -> None:
    """Send every message to `log_callback(level, text, user_data)`, and none to the root logger. None undoes that."""
    if not (log_callback is None or callable(log_callback)):
        raise ArgumentError(f"a log callback must be callable, unlike {log_callback!r:.60}")
    if relay := _relay():
        _logger.removeHandler(relay)
        level, _logger.propagate = relay.replaced_settings
        _logger.setLevel(level)
    if log_callback:
        _logger.addHandler(_Relay(log_callback, user_data))
        _logger.setLevel(logging.DEBUG)
        _logger.propagate = False


def llama_log_get() -> tuple[LogCallback | None, Any]:
    """The callback and its user data."""
    return (relay.callback, relay.user_data) if (relay := _relay()) else (None, None)
