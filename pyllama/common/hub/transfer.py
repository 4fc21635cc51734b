"""Transfers one file from the hub over HTTP, resuming what an earlier run left.

huggingface_hub's own download discards an interrupted file, and its Xet client cannot resume one either.
"""

import logging
import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from pyllama import progress
from pyllama.common.hub.file_records import checksum
from pyllama.errors import DownloadError, LlamaError

log = logging.getLogger(__name__)

# Given a file's first bytes, it raises to refuse the file, or returns whether it has seen enough.
Inspector = Callable[[bytes], bool]

_MIN_SHOWN = 4 << 20
_MAX_RANGE = 16 * 10**9  # huggingface_hub does not ask for more than 50 GB in one response
_MAX_INSPECTED = 64 << 20
_RETRY_SECONDS = (0, 1, 2)


class _RangeError(Exception):
    """A range was refused or mistaken. The transfer is tried again from the start."""


class RemoteFile(NamedTuple):
    name: str
    url: str
    etag: str
    size: int | None
    sha256: str | None


def describe(repository: str, commit: str, listed: RepoSibling, token: str | None) -> RemoteFile:
    """Join a file's headers to its listing. The hub's ETag is a large file's checksum, but a mirror's may not be."""
    file, url = listed.rfilename, hf.hf_hub_url(repository, listed.rfilename, revision=commit)
    metadata = hf.get_hf_file_metadata(url, token=token, timeout=hf.constants.HF_HUB_ETAG_TIMEOUT)
    if not metadata.etag or not re.fullmatch(r"\w[\w.=+-]{0,127}", metadata.etag, re.ASCII):  # it names a file
        raise DownloadError(f"the hub gave {file} no usable ETag; check HF_ENDPOINT")
    checksums = (listed.lfs.sha256 if listed.lfs else "", metadata.etag)
    sha256 = next((text for text in checksums if re.fullmatch(r"[0-9a-f]{64}", text)), None)
    return RemoteFile(file, url, metadata.etag, listed.size if metadata.size is None else metadata.size, sha256)


def _append(remote: RemoteFile, partial: Path, token: str | None) -> Iterator[int]:
    """Add one response to `partial`, and yield its size as that grows."""
    start = partial.stat().st_size
    headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
    if (remote.size or 0) - start > _MAX_RANGE:
        headers["Range"] = f"bytes={start}-{start + _MAX_RANGE - 1}"
    elif start:
        headers["Range"] = f"bytes={start}-"
    with http_stream_backoff(
        "GET",
        remote.url,
        headers=headers,
        timeout=hf.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_exceptions=(),
        retry_on_status_codes=(408, 429),
    ) as response:
        is_rest = response.status_code == 206  # a mirror may ignore the range, and send everything
        if response.status_code == 416 or (
            is_rest and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        ):
            partial.write_bytes(b"")  # or every later start would ask for the same range
            raise _RangeError(f"the hub did not send the part of {remote.name} that was asked for")
        hf.hf_raise_for_status(response)
        with partial.open("ab" if is_rest else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                file.flush()
                yield file.tell()


def _complete(remote: RemoteFile, partial: Path, token: str | None) -> Generator[int, None, None]:
    """Append until `partial` is long enough. A broken connection is made again for as long as that gets further."""
    furthest, pauses = partial.stat().st_size, iter(_RETRY_SECONDS)
    while partial.stat().st_size != remote.size:
        try:
            yield from _append(remote, partial, token)
            if remote.size is None:
                return
            failure: Exception = DownloadError(f"the hub sent only part of {remote.name}")
        except (LlamaError, OSError):  # the disk's errors, and the hub's refusals
            raise
        except Exception as error:  # noqa: BLE001 - the HTTP client, and so its errors, change between versions
            failure = error
        if (size := partial.stat().st_size) > furthest:
            furthest, pauses = size, iter(_RETRY_SECONDS)
        if (pause := next(pauses, None)) is None:
            raise failure
        time.sleep(pause)


def _transfer(remote: RemoteFile, partial: Path, token: str | None, inspect: Inspector | None) -> None:
    inspected = 0
    with closing(_complete(remote, partial, token)) as sizes:
        for size in sizes:
            if remote.size is not None and size > remote.size:
                return
            if inspect and 2 * inspected < size and inspected < _MAX_INSPECTED:
                with partial.open("rb") as file:
                    inspected = _MAX_INSPECTED if inspect(file.read(min(size, _MAX_INSPECTED))) else size
            if remote.size and remote.size >= _MIN_SHOWN:
                progress.report(f"Downloading {remote.name}", size, remote.size)


def fetch(remote: RemoteFile, partial: Path, token: str | None, inspect: Inspector | None = None) -> None:
    """Make `partial` the whole file, checked against its size and checksum. An interruption keeps what has come."""
    while True:
        partial.touch()
        is_resumed = partial.stat().st_size > 0
        if not is_resumed or partial.stat().st_size <= (remote.size or 0):
            _transfer(remote, partial, token, inspect)
            if remote.size in (None, partial.stat().st_size) and (
                not remote.sha256 or checksum(partial) == remote.sha256
            ):
                return
        partial.unlink()
        if not is_resumed:
            raise DownloadError(f"{remote.name} arrived damaged: its size or checksum is not what the hub said")
        log.info("what an earlier run left of %s is damaged, so it is fetched whole", remote.name)
