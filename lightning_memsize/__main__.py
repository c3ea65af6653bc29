import sys

from lightning_memsize.cli import main

if __name__ == "__main__":
    sys.exit(main())
