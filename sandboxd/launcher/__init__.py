"""The launcher, a C program in src/ that builds sandboxes, and what Python needs to talk to it.

Only the standard library and relative imports are used, as a template loads this package alone.
"""

import os

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # where sandboxd is installed
PROGRAM = os.path.join(os.path.dirname(__file__), "sandboxd-launcher")
LIBRARY = os.path.join(os.path.dirname(__file__), "launcher.so")  # the same code, for a template

# As it sets up each sandbox's network.
DNS_ADDRESS, HOSTNAME = "127.0.0.53", "sandbox"
