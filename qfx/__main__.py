"""`python -m qfx`. Unlike the `qfx` console script, it imports torch before it parses the arguments."""

import sys

from qfx_cli.main import main

if __name__ == "__main__":
    sys.exit(main())
