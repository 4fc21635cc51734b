import os
import sys
from types import SimpleNamespace

import pytest

from pyllama.backends.code_files import is_private_folder, read_sealed, write_sealed
from pyllama.backends.cpu import code_cache
from pyllama.backends.cpu.isa import choose_isa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's users and groups")


@pytest.fixture
def path(tmp_path):
    write_sealed(path := tmp_path / "home" / "cache" / "kernels" / "a.bin", b"code")
    assert read_sealed(path) == b"code"
    return path


def group_has(monkeypatch, members):
    """The user's own group, as systems with a umask of 002 make it."""
    import grp
    import pwd

    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me", pw_gid=os.getegid() or 77))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name="me", gr_mem=members))


@pytest.mark.parametrize("bit", [0o002, 0o020])
@pytest.mark.parametrize("level", range(4))
def test_code_that_others_can_write_or_swap_is_not_read(path, monkeypatch, level, bit):
    group_has(monkeypatch, ["another"])
    opened = [path, *path.parents][level]
    opened.chmod(opened.stat().st_mode | bit)
    assert read_sealed(path) is None


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="gives a file away")
@pytest.mark.parametrize("level", range(4))
def test_code_that_another_user_owns_or_can_swap_is_not_read(path, level):
    os.chown([path, *path.parents][level], 1234, -1)
    assert read_sealed(path) is None


def test_a_sticky_folder_above_and_a_group_of_one_are_safe(path, monkeypatch):
    group_has(monkeypatch, [])
    path.parents[2].chmod(0o1777)
    os.chown(path.parents[1], -1, os.getegid() or 77)
    path.parents[1].chmod(0o775)
    assert read_sealed(path) == b"code"
    path.parent.chmod(0o1777)
    assert read_sealed(path) is None


def test_a_link_is_judged_by_where_it_is_and_where_it_leads(path, tmp_path):
    (tmp_path / "links").mkdir(0o755)
    (link := tmp_path / "links" / "kernels").symlink_to(path.parent)
    assert read_sealed(link / path.name) == b"code"
    for folder in (link.parent, path.parents[1]):
        folder.chmod(0o777)
        assert read_sealed(link / path.name) is None
        folder.chmod(0o755)


def test_what_is_made_under_any_umask_is_used(tmp_path):
    before = os.umask(0)
    try:
        write_sealed(path := tmp_path / "a" / "b" / "c.bin", b"code")
        assert is_private_folder(tmp_path / "d" / "e")
    finally:
        os.umask(before)
    assert read_sealed(path) == b"code"
    (tmp_path / "d").chmod(0o777)
    assert not is_private_folder(tmp_path / "d" / "e")


def test_an_open_file_is_replaced_by_a_closed_one_and_an_open_folder_is_named(path, caplog):
    path.chmod(0o666)
    write_sealed(path, b"new")
    assert read_sealed(path) == b"new"
    path.parent.chmod(0o777)
    write_sealed(path.with_name("b.bin"), b"code")
    assert f"another user can write to {path.parent}" in caplog.text
    assert os.listdir(path.parent) == [path.name]


def test_a_kernel_in_an_open_cache_is_compiled_again(tmp_path, monkeypatch):
    versions = iter([b"planted", b"compiled"])
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
    monkeypatch.setattr(code_cache, "_compile", lambda *_: code_cache.ObjectCode({}, next(versions)))
    for mode, expected in ((0o700, b"planted"), (0o700, b"planted"), (0o777, b"compiled")):
        tmp_path.chmod(mode)
        assert code_cache.object_code("runner.lead", None, choose_isa())[1].code == expected
