"""A device proves itself at its first use. The verdict is kept for each device, driver and state of the kernels."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pyllama import __version__, progress
from pyllama.backends.code_files import digest_of, read_sealed, write_sealed
from pyllama.backends.gpu.driver import Driver
from pyllama.errors import ComputeError
from pyllama.files import cache_folder
from pyllama.ggml import Backend, quants


def _source_folders(driver: Driver) -> list[Path]:
    """Of the kernels, of the formats that they follow from, and of the driver with its renderer."""
    return [Path(file).parent for file in (__file__, quants.__file__, inspect.getfile(type(driver)))]


def _verdict_path(driver: Driver) -> Path:
    code = digest_of(path for folder in _source_folders(driver) for path in folder.rglob("*.py"))
    key = repr((__version__, driver.description, driver.version, driver.features, code))
    return cache_folder() / "self-tests" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


class SelfTest:
    def __init__(self, driver: Driver, new_backend: Callable[[], Backend]) -> None:
        self._driver, self._new_backend = driver, new_backend
        self._wrong: str | None = None  # the names of the cases that failed, once they are known

    @cached_property
    def _path(self) -> Path:
        return _verdict_path(self._driver)

    def fault(self) -> str | None:
        """Why the device cannot be trusted, or None. Raises OutOfMemoryError if it has no room for the test.

        Only a comparison is kept. An error may pass, as when a driver was reset, so the next use tries again.
        """
        if self._wrong is None and (kept := read_sealed(self._path)) is not None:
            self._wrong = kept.decode()
        if self._wrong is None and self._driver.can_open():  # one that cannot be opened gets nothing anyway
            try:
                self._wrong = self._run()
            except ComputeError as error:
                return f"it could not run its self-test ({error})"
            write_sealed(self._path, self._wrong.encode())
        if not self._wrong:
            return None
        return f"it computes {self._wrong} wrongly under {self._driver.version} (delete {self._path} to test it again)"

    def _run(self) -> str:
        from pyllama.backends.gpu.self_test_cases import wrong_cases

        progress.report(f"Compiling kernels to test {self._driver.name}; the result is kept for next time")
        return ", ".join(wrong_cases(self._new_backend()))
