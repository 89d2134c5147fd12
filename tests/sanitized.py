"""A pytest plugin for `make test-sanitized`: puts that build in place of the usual extension."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

NAME = "specrouter.backends.native._core"

# Child processes do not load the extension, and the sanitizer cannot start under a memory limit.
del os.environ["LD_PRELOAD"]

assert NAME not in sys.modules
spec = spec_from_file_location(NAME, os.environ["SANITIZED_CORE"])
sys.modules[NAME] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
