"""`impasto` with no garbage collector, so that memory which only a circle of references keeps shows as a leak."""

import gc

from impasto.cli.main import main

if __name__ == "__main__":
    gc.disable()
    main()
