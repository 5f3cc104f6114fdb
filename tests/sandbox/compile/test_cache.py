import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernelloop.sandbox.compile.cache import Cache, build_cache
from kernelloop.sandbox.compile.transfer import export_builds, import_builds


def put(cache, key, content):
    with cache.workspace() as folder:
        (folder / "unit.o").write_bytes(content)
        cache.publish(key, [folder / "unit.o"])


def get(cache, key):
    with cache.workspace() as folder:
        return (folder / "unit.o").read_bytes() if cache.fetch(key, folder) else None


@pytest.mark.parametrize("damaged", ["unit.o", "manifest.json"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(tmp_path, damaged):
    cache = Cache(tmp_path)
    put(cache, "key", b"right")
    (tmp_path / "entries/key" / damaged).write_bytes(b"wrong")
    assert get(cache, "key") is None
    put(cache, "key", b"right")
    assert get(cache, "key") == b"right"


def test_the_least_recently_used_go_first(tmp_path):
    cache = Cache(tmp_path, limit_bytes=100_000)
    put(cache, "favourite", bytes(10_000))
    for number in range(40):
        put(cache, str(number), bytes(10_000))
        os.utime(tmp_path / "entries" / str(number), (number, number))
        assert get(cache, "favourite")
        assert sum(path.stat().st_size for path in tmp_path.glob("entries/*/*")) <= 100_000
    assert get(cache, "39") and not get(cache, "0")


def test_racing_builds_never_show_half_an_entry(tmp_path):
    cache = Cache(tmp_path, limit_bytes=300_000)

    def race(number):
        key, content = str(number % 9), bytes([number % 9]) * 50_000
        put(cache, key, content)
        return get(cache, key) in (None, content)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(race, range(200)))


def test_a_killed_builder_frees_its_lock(tmp_path):
    script = (
        "import pathlib, sys, time; from kernelloop.sandbox.compile.cache import Cache\n"
        "with Cache(pathlib.Path(sys.argv[1])).building('key', print): print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with Cache(tmp_path).building("key", while_waiting=holder.kill):
            assert holder.wait() == -9


def test_builds_travel_between_caches(tmp_path):
    key = "a" * 40
    put(build_cache(tmp_path / "here"), key, b"library")
    import_builds(tmp_path / "there", export_builds(tmp_path / "here", [key, "b" * 40]))
    assert get(build_cache(tmp_path / "there"), key) == b"library"
