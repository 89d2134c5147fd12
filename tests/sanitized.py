"""A pytest plugin for `make test-sanitized`: puts that build in place of the usual extension."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

NAME = "specrouter.backends.native._core"

assert NAME not in sys.modules
spec = spec_from_file_location(NAME, os.environ["SANITIZED_CORE"])
sys.modules[NAME] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
