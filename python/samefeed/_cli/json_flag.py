"""`--json`: a subcommand's report is one object, which is printed as it is or drawn as tables."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable

from samefeed._cli.report import Json


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")


def print_report(args: argparse.Namespace, report: Json, draw: Callable[[Json], None]) -> None:
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        draw(report)
