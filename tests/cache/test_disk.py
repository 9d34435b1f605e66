import errno
import subprocess
import sys
from pathlib import Path

import pytest

from rewriter.cache.disk import cache_folder, cached_file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


def entry(contents, key="key"):
    return cached_file("entry", key, lambda: contents)


def test_an_entry_is_made_once_for_each_key(folder):
    assert [entry(*args).read_bytes() for args in [(b"a",), (b"b",), (b"c", "other")]] == [b"a", b"a", b"c"]


def test_a_truncated_entry_is_made_again(folder):
    entry(b"first").write_bytes(b"fi")
    assert entry(b"second").read_bytes() == b"second"


def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(folder):
    entry(b"planted", "shared")
    folder.chmod(0o777)
    assert entry(b"ours", "shared").read_bytes() == b"ours"


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    assert entry(b"still here", "blocked").read_bytes() == b"still here"


def test_concurrent_processes_agree(folder):
    code = """
import os, time
from rewriter.cache.disk import cached_file
print(cached_file("entry", "key", lambda: time.sleep(0.3) or str(os.getpid()).encode()).read_text())
"""
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)]
    (agreed,) = {int(process.communicate()[0]) for process in processes}
    assert agreed in [process.pid for process in processes]


def test_a_full_disk(folder, monkeypatch):
    write = Path.write_bytes

    def full(path, contents):
        if folder in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, contents)

    monkeypatch.setattr(Path, "write_bytes", full)
    assert entry(b"kept elsewhere", "full").read_bytes() == b"kept elsewhere"


def test_a_system_without_user_ids(folder, monkeypatch):
    monkeypatch.delattr("os.getuid")
    assert [entry(contents).read_bytes() for contents in (b"a", b"b")] == [b"a", b"a"]


def test_the_environment_names_the_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == folder
    monkeypatch.delenv("REWRITER_CACHE_DIR")
    assert cache_folder() == tmp_path / "rewriter"


def test_a_user_without_a_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("REWRITER_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert entry(b"still here", "homeless").read_bytes() == b"still here"
