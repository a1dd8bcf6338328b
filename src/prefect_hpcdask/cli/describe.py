"""`prefect-hpcdask describe`: show what a profile would submit, without submitting it."""

import argparse
import json
from typing import Any

from prefect_hpcdask.cli.profile_argument import add_profile_argument


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "describe",
        help="show the settings, where each came from, and the job script",
        description="Show each setting with its source, jobs against workers, and the job script "
        "or manifest. Nothing is submitted, and the scheduler need not be installed.",
    )
    add_profile_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from prefect_hpcdask.cli.description import as_text, description
    from prefect_hpcdask.settings.arguments import RunnerArguments
    from prefect_hpcdask.settings.resolve import explain

    described = description(explain(RunnerArguments(profile=arguments.profile)))
    print(json.dumps(described, indent=2) if arguments.json else as_text(described))
    return 0
