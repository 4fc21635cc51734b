"""Send llama-server 1,000 mixed requests from twelve clients, and watch its memory and how soon /health answers."""

import argparse
import http.client
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import psutil

from benchmarks import files, pages
from tests.support.server import serving
from tests.support.soak import soak

_PARTS = 5


def watch_health(address: str, pipe: Connection) -> None:
    """In a process of its own, so that the clients' threads do not delay it."""
    connection, waits = http.client.HTTPConnection(address), []
    while not pipe.poll(0.05):
        started = time.perf_counter()
        connection.request("GET", "/health")
        if connection.getresponse().read() != b'{"status":"ok"}':
            raise SystemExit("/health is not ok")
        waits.append(time.perf_counter() - started)
    pipe.send(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    wrong, sizes, (ours, theirs) = {}, [], multiprocessing.Pipe()
    with serving("-m", files.model("135M", "Q8_0"), "-c", 2048, "--embeddings") as server:
        multiprocessing.Process(target=watch_health, args=(server.url.partition("//")[2], theirs), daemon=True).start()
        theirs.close()
        for part in range(_PARTS):
            wrong |= soak(server, range(part, args.requests, _PARTS))
            sizes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
        ours.send("stop")
        waits = [1e3 * wait for wait in ours.recv()]
    if wrong:
        raise SystemExit(f"wrong outcomes, by seed: {wrong}")
    rows = [
        ["Resident memory after each fifth of the requests", ", ".join(f"{size:.0f}" for size in sizes) + " MB"],
        [
            f"`/health`, asked {len(waits):,} times: median and worst",
            f"{statistics.median(waits):.1f} and {max(waits):.0f} ms",
        ],
    ]
    print(text := pages.table([f"{args.requests:,} requests", "Result"], rows))
    pages.replace_section("server.md", "soak", text)


if __name__ == "__main__":
    main()
