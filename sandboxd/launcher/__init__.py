"""Builds sandboxes. It runs in an interpreter of its own and never sees a call's data.

Only the standard library and relative imports are used, so that nothing else is loaded there.
Start reading at `confine.py`.
"""

import os

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # where sandboxd is installed
