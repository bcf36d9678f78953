"""A pytest plugin that gives every property test many times its usual examples."""

from hypothesis import HealthCheck, settings

FACTOR = 20


def pytest_collection_modifyitems(items):
    from tests.soak.conftest import times  # Not before pytest has loaded the fixtures that it imports.

    factor = times(1, FACTOR)
    for test in {item.function for item in items}:
        # A profile would not do, since a test's own settings win over it.
        if usual := getattr(test, "_hypothesis_internal_use_settings", None):
            more = settings(usual, max_examples=factor * usual.max_examples, suppress_health_check=list(HealthCheck))
            test._hypothesis_internal_use_settings = more
