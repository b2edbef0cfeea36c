"""`python -m testbed NAME...` prints where each program is, installing it first if need be."""

import argparse
import sys
from collections.abc import Callable

from testbed import programs

FINDERS: dict[str, Callable[[], str]] = {
    "redis": programs.find_redis_server,
    "redis-8": programs.redis_8_server,
    "valkey": programs.valkey_server,
    "rabbitmq": programs.find_rabbitmq_server,
    "python3.10": lambda: programs.find_python("3.10"),
}

parser = argparse.ArgumentParser(prog="python -m testbed", description=__doc__)
parser.add_argument("names", nargs="+", choices=FINDERS)
try:
    for name in parser.parse_args().names:
        print(FINDERS[name]())
except programs.MissingProgram as error:
    sys.exit(str(error))
