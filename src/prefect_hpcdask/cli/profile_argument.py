"""The argument that `describe` and `check` share."""

import argparse


def add_profile_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "profile",
        nargs="?",
        metavar="FILE",
        help="a profile's path or name (default: what a bare HPCDaskTaskRunner() would use)",
    )
