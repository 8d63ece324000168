"""`python -m pyomo_subset.cli`, the same as `pyomo-subset`."""

import sys

from pyomo_subset.cli import main

if __name__ == "__main__":
    sys.exit(main())
