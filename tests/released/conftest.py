import contextlib
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest
from kernelloop.sandbox.devices.inventory import matching_devices

HERE = Path(__file__).parent
sys.path.append(str(HERE))


@pytest.fixture(params=sorted(path.stem for path in HERE.glob("*.zip")))
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    """A folder with what a user of that release has kept. Its database is that of the folder's `home`."""
    shutil.unpack_archive(HERE / f"{release}.zip", tmp_path)
    (tmp_path / "home").mkdir()
    (tmp_path / "kernelloop.db").rename(tmp_path / "home/kernelloop.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "home/kernelloop.db")) as database, database:
        # A run keeps to its model of device, and the user's is still the same.
        database.execute("UPDATE runs SET hardware = ?", [matching_devices("cpu")[0].hardware])
    return tmp_path
