import sys

from plugbox_bridge.cli import main

sys.exit(main())
