"""Run transformers' converters from Meta's layout. Takes a JSON list of [script, function, arguments]."""

import json
import runpy
import sys

for script, function, arguments in json.loads(sys.argv[1]):
    runpy.run_path(script)[function](**arguments)
