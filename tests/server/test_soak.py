from tests.support.server import serving
from tests.support.soak import soak


def test_mixed_requests_get_no_server_error_and_leave_no_slot_busy(tiny_path):
    with serving(
        "-m", tiny_path, "-np", 3, "-t", 1, "-c", 1024, "--embeddings", "--spec-type", "ngram-simple"
    ) as server:
        assert soak(server, range(300)) == {}
