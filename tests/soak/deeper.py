"""A pytest plugin that gives every property test many times its usual examples."""

from hypothesis import HealthCheck, settings

from tests.soak.conftest import times

FACTOR = times(1, 20)


def pytest_collection_modifyitems(items):
    for test in {item.function for item in items}:
        # A profile would not do, since a test's own settings win over it.
        if usual := getattr(test, "_hypothesis_internal_use_settings", None):
            more = settings(usual, max_examples=FACTOR * usual.max_examples, suppress_health_check=list(HealthCheck))
            test._hypothesis_internal_use_settings = more
