import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from plugbox.errors import PackageNotStored
from plugbox.plugins.loading import load_files
from plugbox.plugins.packages.store import Store
from tests.support.packages import Link, contents, listed, whole, write


def package(text="x"):
    return load_files(listed(whole({"text": text}))).package


def test_a_package_comes_back_whole_from_a_private_folder(loaded, settings, tmp_path):
    settings = replace(settings, home=tmp_path / "new" / "home")
    original = loaded(whole({"big": os.urandom(3 << 20), "link": Link("big"), "out": Link("/"), "nil": ""})).package
    Store(settings).put(original)
    stored = Store(settings).get(original.digest)
    assert (stored.digest, stored.files, contents(stored)) == (original.digest, original.files, contents(original))
    assert stat.S_IMODE(settings.home.stat().st_mode) == 0o700


def test_writers_at_once_leave_one_copy(settings):
    with ThreadPoolExecutor(8) as pool:
        copies = list(pool.map(lambda _: contents(Store(settings).put(package("x" * 500_000))), range(8)))
    assert copies == [contents(package("x" * 500_000))] * 8
    assert len(list(settings.home.glob("*/*"))) == 1


def test_a_killed_writer_leaves_no_package(settings, tmp_path):
    code = """
import os, sys
from plugbox import Settings, load
from plugbox.plugins.packages.store import Store
package = load(sys.argv[1]).package
print(package.digest, flush=True)
read = package.read
package.read = lambda file: os.kill(os.getpid(), 9) if file.path == "plugin.json" else read(file)
Store(Settings.load()).put(package)
"""
    root = write(tmp_path, whole({"big": bytes(1 << 20)}))
    done = subprocess.run([sys.executable, "-c", code, root], env={"PLUGBOX_HOME": settings.home}, capture_output=True)
    assert done.returncode == -signal.SIGKILL
    with pytest.raises(PackageNotStored):
        Store(settings).get(done.stdout.decode().strip())
    assert Store(settings).collect([], grace_seconds=0) == 1


def test_collecting_spares_what_is_kept_or_was_used_lately(settings):
    store = Store(settings)
    kept, used, put_again, idle = (store.put(package(text)).digest for text in "abcd")
    for path in settings.home.glob("*/*"):
        os.utime(path, (0, 0))
    store.get(used)
    store.put(package("c"))
    assert store.collect([kept]) == 1
    assert [store.touch(digest) for digest in (kept, used, put_again, idle)] == [True, True, True, False]


@pytest.mark.parametrize("place", [0, -20, -3])
def test_a_damaged_copy_is_never_served_and_is_written_anew(settings, place):
    store = Store(settings)
    digest = store.put(package()).digest
    [path] = settings.home.glob("*/*")
    data = bytearray(path.read_bytes())
    data[place] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(PackageNotStored):
        contents(store.get(digest))
    assert contents(store.put(package())) == contents(package())
