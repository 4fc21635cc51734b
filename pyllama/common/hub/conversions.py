"""The cache of converted checkpoints: whether a conversion is still good, and making it again."""

import atexit
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pyllama.common.hub import file_records as records
from pyllama.files.cache import make_cache_folder

log = logging.getLogger(__name__)

# Raise this when a conversion that the converter wrote before would now give other results.
CONVERTER_VERSION = 1


def is_current(path: Path, allow_provisional: bool = False) -> bool:
    """Whether `path` is an undamaged conversion by this converter."""
    record = records.read_record(path)
    if not record or record.converter != CONVERTER_VERSION or (record.is_provisional and not allow_provisional):
        return False
    return records.is_intact(path, record)


def source_commit(path: Path) -> str:
    """The commit that was converted, or "" if that is unknown."""
    record = records.read_record(path)
    return record.commit if record else ""


def write(target: Path, convert: Callable[[Path], object], commit: str = "", is_provisional: bool = False) -> Path:
    """Convert to `target` or, if the cache cannot be written, to a file that lasts as long as the process."""
    try:
        make_cache_folder(target.parent)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError:
        log.warning("cannot write to %s, so the model is converted at every start; set PYLLAMA_CACHE", target.parent)
        target = Path(tempfile.mkdtemp(prefix="pyllama-")) / target.name
        atexit.register(shutil.rmtree, target.parent, ignore_errors=True)
        convert(target)
        return target
    if not records.is_undamaged(target):
        remove(target)  # the writer spares a file that does not look like a model
    convert(target)
    records.seal(target, None, CONVERTER_VERSION, commit, is_provisional)
    return target


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        records.forget(path)
