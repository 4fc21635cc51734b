"""The one thread for preparing that may take long, which ordinary requests do not wait for."""

import threading
from concurrent.futures import ThreadPoolExecutor

_thread = threading.local()
bulk_preparer = ThreadPoolExecutor(1, "pyllama-prepare-bulk", lambda: setattr(_thread, "is_apart", True))


class NotApartError(Exception):
    """`aside` then starts the work again, on that thread."""


def require_apart() -> None:
    """For work that finds that it may take long, and has changed nothing yet."""
    if not hasattr(_thread, "is_apart"):
        raise NotApartError
