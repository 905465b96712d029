"""Calls one contender: `python -m benchmarks.contenders MODULE.FUNCTION JSON_ARGUMENTS RESULT_PATH`."""

import json
import sys
from importlib import import_module
from pathlib import Path

name, arguments, result_path = sys.argv[1:]
module_name, function_name = name.split(".")
function = getattr(import_module(f"benchmarks.contenders.{module_name}"), function_name)
Path(result_path).write_text(json.dumps(function(**json.loads(arguments))))
