"""`python -m chipmill`."""

from chipmill.cli import main

if __name__ == "__main__":
    main()
