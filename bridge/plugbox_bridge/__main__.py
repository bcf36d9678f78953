"""`python -m plugbox_bridge` is the `plugbox-bridge` command."""

import sys

from plugbox_bridge.cli import main

sys.exit(main())
