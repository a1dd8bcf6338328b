"""`prefect-hpcdask report`: print a run's report, or its whole record."""

import argparse
import json
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="print the report of a flow run",
        description="Print the report of a flow run, read from the Prefect API.",
    )
    parser.add_argument("flow_run_id", metavar="FLOW_RUN_ID")
    parser.add_argument(
        "--attempt", type=int, metavar="N", help="which attempt, from 1 (default: the latest)"
    )
    parser.add_argument("--json", action="store_true", help="print the whole run record")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from prefect_hpcdask.report.document import as_text
    from prefect_hpcdask.report.page import page
    from prefect_hpcdask.report.record import read_run_record

    record = read_run_record(arguments.flow_run_id, arguments.attempt)
    print(json.dumps(record, indent=2) if arguments.json else as_text(page(record)))
    return 0
