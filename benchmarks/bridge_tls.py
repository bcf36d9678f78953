"""The figures of `benchmarks.bridge` over TLS, with a store of public authorities loaded as in real use."""

from benchmarks.bridge import measure_over
from benchmarks.harness import Result


def measure(rounds: int) -> list[Result]:
    return measure_over("https", rounds)
