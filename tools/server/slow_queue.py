"""The one thread for preparing that may take long, which ordinary requests do not wait for."""

import threading
from concurrent.futures import ThreadPoolExecutor

_thread = threading.local()
slow_queue = ThreadPoolExecutor(1, "pyllama-prepare-bulk", lambda: setattr(_thread, "is_slow_queue", True))


class NeedsSlowQueueError(Exception):
    """`run_in_thread` then starts the work again, on that thread."""


def require_slow_queue() -> None:
    """For work that finds that it may take long, and has changed nothing yet."""
    if not hasattr(_thread, "is_slow_queue"):
        raise NeedsSlowQueueError
