"""`python -m samefeed`."""

import sys

from samefeed._cli import main

if __name__ == "__main__":
    sys.exit(main())
