"""`python -m plugbox` is the `plugbox` command."""

from plugbox.cli.main import main

raise SystemExit(main())
