import pytest

from tests.support.sessions import Cli


class UnpreparedCli(Cli):
    """Installs without preparing, since most packages here name servers that do not exist."""

    def __call__(self, *arguments, **options):
        return super().__call__(*unprepared(arguments), **options)

    def start(self, *arguments, **options):
        return super().start(*unprepared(arguments), **options)


def unprepared(arguments):
    action = next((it for it in arguments[1:3] if it in ("install", "add", "update")), None)
    if arguments[0] != "plugins" or not action:
        return arguments
    after = arguments.index(action) + 1
    return (*arguments[:after], "--no-prepare", *arguments[after:])


@pytest.fixture
def cli(home):
    return UnpreparedCli(home)
