"""Registers the fixtures of every module in `tests/support` that has some."""

import signal
from pathlib import Path

from hypothesis import settings

pytest_plugins = [
    f"tests.support.{file.stem}"
    for file in sorted((Path(__file__).parent / "support").glob("*.py"))
    if "@pytest.fixture" in file.read_text()
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
