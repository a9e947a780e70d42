"""`python -m coalscope.cli`, for when the `coalscope` command is not on the path."""

from coalscope.cli import main

if __name__ == "__main__":
    main()
