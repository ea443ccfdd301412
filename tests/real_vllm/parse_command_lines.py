"""Runs where vLLM is installed: parses each command line on stdin with vLLM's own parser."""

import json
import sys

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser(prog="vllm")
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
parsed = {name: vars(parser.parse_args(argv[1:])) for name, argv in json.load(sys.stdin).items()}
print("parsed:", json.dumps(parsed, default=str))
