"""Run the `chipmill` command from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent / "workflow"))
    from chipmill.cli import main

    main()
