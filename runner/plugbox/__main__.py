"""The entry point of the `plugbox` command, and of `python -m plugbox`."""

import _signal  # type: ignore[import-not-found]  # Unlike `signal`, it is built in, and so costs no time.


def main() -> int:
    """Run the command. Before it has begun and after it has ended, Ctrl-C ends the process without a traceback."""
    handler = _signal.getsignal(_signal.SIGINT)
    quiet = _signal.SIG_DFL if handler is _signal.default_int_handler else handler
    _signal.signal(_signal.SIGINT, quiet)
    from plugbox.cli.main import run

    try:
        try:
            _signal.signal(_signal.SIGINT, handler)
            return run()
        finally:
            _signal.signal(_signal.SIGINT, quiet)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    raise SystemExit(main())
