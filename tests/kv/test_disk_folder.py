"""The disk cache's files: checked, private, bounded, and written behind the engine's back."""

import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from specrouter.errors import SetupError
from specrouter.kv.disk import writer as writing
from specrouter.kv.disk.folder import Folder
from specrouter.kv.disk.writer import Writer

SIZE, ENTRY = 1_000_000, 50_000


def name(number):
    return f"{number:064x}"


def data(number):
    return bytes([number % 256]) * ENTRY


def fill(folder, numbers):
    for number in numbers:
        folder.write(name(number), [data(number)[:7], data(number)[7:]])


def sound(folder, numbers=range(200)):
    return [number for number in numbers if folder.read(name(number), ENTRY) == data(number)]


def on_disk(folder):
    """As `du` counts."""
    return sum(512 * path.stat().st_blocks for path in (folder.path, *folder.path.iterdir()))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "state" / "prefixes", SIZE)


DAMAGE = {
    "empty": lambda whole, _: b"",
    "cut short": lambda whole, _: whole[:-1],
    "too long": lambda whole, _: whole + b"\0",
    "one bit": lambda whole, _: whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:],
    "zeros after a power cut": lambda whole, _: whole[:4096].ljust(len(whole), b"\0"),
    "another format": lambda whole, _: whole.replace(b"KV 1", b"KV 2"),
    "another entry": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_entry_is_a_miss_and_makes_way(folder, damage):
    fill(folder, [1, 2])
    file = folder.path / name(1)
    file.write_bytes(DAMAGE[damage](file.read_bytes(), (folder.path / name(2)).read_bytes()))
    assert folder.read(name(1), ENTRY) is None
    assert not folder.touch(name(1))
    assert sound(folder) == [2]


def test_only_the_owner_can_read_it_whatever_the_umask_and_after_it_is_cleared(tmp_path):
    (path := tmp_path / "prefixes").mkdir(0o755)
    before = os.umask(0)
    try:
        folder = Folder(path, SIZE)
        for _ in range(2):
            fill(folder, [1])
            assert stat.S_IMODE(path.stat().st_mode) == 0o700
            assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o600}
            shutil.rmtree(path)
    finally:
        os.umask(before)


def test_a_folder_that_cannot_be_used_is_a_clear_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="choose another --state-dir"):
        Folder(tmp_path / "file" / "prefixes", SIZE)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SetupError, match="another user"):
        Folder(tmp_path, SIZE)


def test_the_size_is_never_passed_and_the_least_recently_used_go_first(folder):
    (folder.path / "notes.txt").touch()
    for number in range(60):
        fill(folder, [number])
        folder.touch(name(0))
        assert on_disk(folder) <= SIZE
    first, *others = sound(folder)
    assert first == 0 and len(others) >= 15
    assert others == list(range(60 - len(others), 60))
    assert (folder.path / "notes.txt").exists()


def test_a_smaller_size_or_a_lost_count_is_kept_to(folder):
    fill(folder, range(18))
    Writer(smaller := Folder(folder.path, SIZE // 4)).close()
    assert sound(smaller) == [14, 15, 16, 17]
    (folder.path / "usage").write_text("1")
    fill(smaller, [18])
    assert on_disk(smaller) <= SIZE // 4
    with pytest.raises(OSError, match="more than --disk-cache"):
        smaller.write(name(19), [bytes(SIZE // 4)])
    assert sound(smaller) == [15, 16, 17, 18]


def in_a_process(folder, code):
    start = "from pathlib import Path; from specrouter.kv.disk.folder import Folder"
    opened = f"folder = Folder(Path({str(folder.path)!r}), {SIZE})"
    write = f"write = lambda n: folder.write(f'{{n:064x}}', [bytes([n % 256]) * {ENTRY}])"
    return subprocess.Popen([sys.executable, "-c", "\n".join([start, opened, write, code])])


def test_processes_share_a_folder_and_its_size(folder):
    others = [in_a_process(folder, f"for n in range(600): write(n * {k} % 200)") for k in (1, 7)]
    while any(other.poll() is None for other in others):
        for number in range(200):
            assert folder.read(name(number), ENTRY) in (None, data(number))
    assert [other.returncode for other in others] == [0, 0]
    assert on_disk(folder) <= SIZE
    assert sound(folder)


def test_a_kill_in_mid_write_loses_only_that_entry(folder):
    fill(folder, [1, 2])
    fatal = "import resource as r, signal as s; s.signal(s.SIGXFSZ, s.SIG_DFL)"
    limits = "r.setrlimit(r.RLIMIT_CORE, (0, 0)); r.setrlimit(r.RLIMIT_FSIZE, (9000, 9000))"
    assert in_a_process(folder, f"{fatal}; {limits}; write(3)").wait() == -signal.SIGXFSZ
    assert (folder.path / "partial").stat().st_size == 9000
    assert not folder.has(name(3))
    fill(folder, [4])
    assert sound(folder) == [1, 2, 4]
    assert not (folder.path / "partial").exists()


def test_a_write_that_fails_half_way_leaves_nothing(folder):
    fill(folder, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            fill(folder, [2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert sorted(file.name for file in folder.path.iterdir()) == [name(1), "usage"]


def test_a_nearly_full_disk_is_left_alone_with_one_warning(folder, monkeypatch, caplog):
    fill(folder, range(18))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 << 20))
    writer = Writer(folder)
    for number in range(18, 22):
        writer.save(name(number), lambda: [data(0)], is_new=True)
    writer.close()
    assert sound(folder) == list(range(18))
    assert caplog.text.count("under 256 MiB free") == 1


def test_a_stuck_disk_holds_up_nobody_and_takes_bounded_memory(folder, monkeypatch):
    moving = threading.Event()
    monkeypatch.setattr(folder, "trim", moving.wait)
    monkeypatch.setattr(writing, "_MOST_COPIED", 3 * ENTRY)
    writer, page = Writer(folder), []
    for number in range(6):
        page[:] = [data(number)]
        writer.save(name(number), page.copy, is_new=True)
        writer.evict(name(number))
    page[:] = [data(4)]  # It is computed again, and this time it stays in memory.
    writer.save(name(4), page.copy, is_new=True)
    moving.set()
    writer.close()
    assert [number for number in range(6) if folder.has(name(number))] == [0, 1, 2, 4]
    assert sound(folder) == [0, 1, 2, 4]


def test_a_page_that_is_evicted_while_it_is_read_is_saved_as_it_was(folder):
    writer, reads = Writer(folder), []

    def read():
        reads.append(None)
        if len(reads) > 1:
            return [data(1)]
        writer.evict(name(1))
        return [data(2)]

    writer.save(name(1), read, is_new=True)
    writer.close()
    assert sound(folder) == [1]


def test_a_stop_does_not_wait_for_ever(folder, monkeypatch, caplog):
    moving = threading.Event()
    monkeypatch.setattr(folder, "trim", moving.wait)
    monkeypatch.setattr(writing, "_CLOSING_S", 0.01)
    writer = Writer(folder)
    writer.save(name(1), lambda: [data(1)], is_new=True)
    writer.close()
    moving.set()
    assert "too slow to save 1 pages" in caplog.text
