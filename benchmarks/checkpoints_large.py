"""A checkpoint and a restore of 2 GB, beside `tar` and `gzip`. It needs 10 GB of free disk."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.checkpoints import compare, large_files
from benchmarks.harness import Result


def measure(rounds: int) -> list[Result]:
    with TemporaryDirectory() as scratch:
        large_files(Path(scratch, "tree"), 2048)
        return asyncio.run(compare("2 GiB in 4 files", 1, Path(scratch)))
