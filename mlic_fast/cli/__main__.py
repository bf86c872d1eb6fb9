"""``python -m mlic_fast.cli`` is ``mlic-fast``."""

from mlic_fast.cli import main

if __name__ == "__main__":
    main()
