"""A script: compiles the grammar on standard input, or is killed trying.

llguidance cannot be interrupted, and some small schemas take it minutes. So a grammar is first
compiled in this process, which can be.
"""

import re
import sys
import time
from contextlib import suppress

SECONDS = 2  # Of CPU time. The schemas of real programs take milliseconds.
_BYTES = 1 << 30

if __name__ == "__main__":
    with suppress(ImportError, ValueError):  # Windows has no limits, and macOS none on memory.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    from llguidance import LLMatcher, LLTokenizer

    # The model's tokenizer takes long to load, and a vocabulary of bytes lacks its ids.
    lark = re.sub(r"<\[\d+\]>", "<[0]>", sys.stdin.buffer.read().decode())
    began = time.process_time()
    LLMatcher(LLTokenizer("byte"), lark, log_level=0).compute_bitmask()
    print(time.process_time() - began)
