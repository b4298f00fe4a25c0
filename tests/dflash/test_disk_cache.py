import errno
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dflash_reference._base.disk_cache import FOLDER_VARIABLE, DiskCache, cache_root, key_of

SIZE, BLOCK = 4000, 4096
KEYS = [key_of(number) for number in range(40)]


def content(key):
    return key.encode() * (SIZE // len(key))


def put(cache, key):
    return cache.write(key, SIZE, [content(key)])


def get(cache, key):
    return cache.read(key, lambda file: file.read(SIZE))


def stored(folder):
    return {path.stem for path in folder.glob("*.cached")}


@pytest.fixture
def open_cache(tmp_path):
    return lambda entries, **more: DiskCache(tmp_path, entries * BLOCK, "--flag", **more)


def test_the_flag_comes_before_the_variables(monkeypatch, tmp_path, cache_folder):
    assert (cache_root(tmp_path), cache_root(None)) == (tmp_path, cache_folder)
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root(None) == tmp_path / "dflash-reference"


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole, other: b"",
        lambda whole, other: whole[:-1],
        lambda whole, other: bytes(len(whole)),
        lambda whole, other: whole[:9] + b"!" + whole[10:],
        lambda whole, other: other,
    ],
)
def test_a_damaged_entry_is_a_miss_and_its_room_is_free(open_cache, tmp_path, damage, caplog):
    cache = open_cache(2)
    assert put(cache, KEYS[0]) and put(cache, KEYS[1])
    path, other = (tmp_path / f"{key}.cached" for key in KEYS[:2])
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    cache = open_cache(2, needed=KEYS)
    assert get(cache, KEYS[0]) is None
    assert f"{path} is damaged" in caplog.text
    assert put(cache, KEYS[0])
    assert get(cache, KEYS[0]) == content(KEYS[0])


def test_the_least_recently_used_goes_unless_it_is_needed(open_cache, tmp_path, caplog):
    cache = open_cache(3)
    for age, key in enumerate(KEYS[:3]):
        put(cache, key)
        os.utime(tmp_path / f"{key}.cached", (age, age))
    get(cache, KEYS[0])
    assert put(open_cache(3), KEYS[3])
    assert stored(tmp_path) == {KEYS[0], KEYS[2], KEYS[3]}

    cache = open_cache(3, needed=KEYS[2:])
    assert [put(cache, key) for key in KEYS[4:7]] == [True, False, False]
    assert stored(tmp_path) == set(KEYS[2:5])
    assert caplog.text.count("raise --flag") == 1
    assert open_cache(1, needed=KEYS[2:3]).trim() == stored(tmp_path) == {KEYS[2]}


def test_an_entry_over_the_budget_evicts_nothing(open_cache, tmp_path):
    put(open_cache(1), KEYS[0])
    assert not open_cache(1).write(KEYS[1], 2 * SIZE, [bytes(2 * SIZE)])
    assert stored(tmp_path) == {KEYS[0]}


def test_only_its_own_files_are_deleted(open_cache, tmp_path):
    files = [tmp_path / name for name in ("notes.cached", KEYS[0], f"{KEYS[0]}.killed.partial")]
    for file in files:
        file.write_bytes(bytes(SIZE))
        os.utime(file, (0, 0))
    open_cache(0).trim()
    assert [file.exists() for file in files] == [True, True, False]


def test_an_entry_in_progress_is_unseen_and_counts_for_the_budget(open_cache, tmp_path):
    def blocks():
        yield content(KEYS[0])[:100]
        assert get(open_cache(1), KEYS[0]) is None
        assert not put(open_cache(1), KEYS[1])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_cache(1).write(KEYS[0], SIZE, blocks())
    assert not list(tmp_path.glob(f"{KEYS[0]}*"))


def test_an_entry_that_two_write_counts_once(open_cache, tmp_path):
    first, second = (open_cache(2, needed=KEYS) for _ in range(2))
    assert put(first, KEYS[0]) and put(second, KEYS[0]) and put(second, KEYS[1])
    assert stored(tmp_path) == set(KEYS[:2])


def test_writers_share_one_budget(open_cache, tmp_path):
    together = threading.Barrier(4)

    def fill(first):
        cache = open_cache(10, needed=KEYS)
        together.wait()
        return sum(put(cache, key) for key in KEYS[first::4])

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(fill, range(4))) == len(stored(tmp_path)) == 10
    assert all(get(open_cache(10), key) == content(key) for key in stored(tmp_path))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_is_named_once_and_still_serves(
    open_cache, monkeypatch, caplog, code
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    put(cache := open_cache(9), KEYS[0])
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert not any(put(cache, key) for key in KEYS[1:3])
    assert caplog.text.count(os.strerror(code)) == 1
    assert get(cache, KEYS[0]) == content(KEYS[0])


def test_room_is_left_for_checkpoints(open_cache, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * BLOCK))
    assert put(open_cache(9, spare=2 * BLOCK), KEYS[0])
    assert not put(open_cache(9, spare=3 * BLOCK), KEYS[1])
    assert "nearly full" in caplog.text
