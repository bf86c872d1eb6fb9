"""The store behind every cache."""

import multiprocessing
import random
import sqlite3

import pytest

from mlic_fast.inference.store import FILE, Store


def entries(prefix, count=30):
    return {f"{prefix}{i}": random.Random(i).randbytes(3000 * i) for i in range(count)}


def test_reading_makes_no_file(tmp_path):
    assert Store(tmp_path / "absent").get(["a"]) == {} and not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(20))
def test_damage_gives_no_wrong_value_and_is_mended_by_writing(tmp_path, seed):
    store, written, chance = Store(tmp_path), entries("key", 8), random.Random(seed)
    store.put(written)
    content = bytearray((tmp_path / FILE).read_bytes())
    # The pages begin with their tables, where damage does the most harm.
    start = 16384 * chance.randrange(len(content) // 16384) + chance.choice([0, 8, 100, 16300])
    content[start : start + 40] = chance.randbytes(40)
    (tmp_path / FILE).write_bytes(content)
    assert store.get(written).items() <= written.items()
    store.put(written)
    assert store.get(written) == written


def test_a_flipped_byte_in_the_header_or_the_tables_text_is_mended(tmp_path):
    store, written = Store(tmp_path), entries("key", 2)
    store.put(written)
    whole = (tmp_path / FILE).read_bytes()
    text = whole.index(b"CREATE TABLE entries")
    for place in [47, *range(text, text + 76, 3)]:
        content = bytearray(whole)
        content[place] ^= 0x80
        (tmp_path / FILE).write_bytes(content)
        assert store.get(written).items() <= written.items()
        store.put(written)
        assert store.get(written) == written


def test_a_value_that_is_too_large_is_refused_and_costs_no_entry(tmp_path, monkeypatch):
    def limited(*arguments, connect=sqlite3.connect):
        (database := connect(*arguments)).setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        return database

    monkeypatch.setattr(sqlite3, "connect", limited)
    (store := Store(tmp_path)).put({"small": b"a"})
    with pytest.raises(OSError, match="too big"):
        store.put({"large": bytes(2000)})
    assert store.get(["small", "large"]) == {"small": b"a"}


def fill(folder, prefix):
    for key, value in entries(prefix).items():
        Store(folder).put({key: value})


def test_processes_write_side_by_side(tmp_path):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=fill, args=(tmp_path, prefix)) for prefix in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    expected = entries("a") | entries("b") | entries("c")
    assert Store(tmp_path).get(expected) == expected


def test_a_limit_frees_the_disk_and_spares_the_newest_entry(tmp_path):
    store = Store(tmp_path, most_bytes=10**6)
    for key in "abcd":
        store.put({key: bytes(2 * 10**6)})
    assert store.get("abcd").keys() == {"d"} and (tmp_path / FILE).stat().st_size < 3 * 10**6


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / FILE).mkdir()
    with pytest.raises(OSError, match=r"cannot write to the cache .*cache\.sqlite"):
        Store(tmp_path).put({"a": b""})
