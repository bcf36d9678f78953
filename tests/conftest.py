"""Registers the fixtures of every module in `tests/support` that has some."""

from pathlib import Path

pytest_plugins = [
    f"tests.support.{file.stem}"
    for file in sorted((Path(__file__).parent / "support").glob("*.py"))
    if "@pytest.fixture" in file.read_text()
]
