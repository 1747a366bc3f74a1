"""The launcher, a C program in src/ that builds sandboxes, and what Python needs to talk to it."""

import os

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # where sandboxd is installed
PROGRAM = os.path.join(os.path.dirname(__file__), "sandboxd-launcher")

# As it sets up each sandbox's network.
DNS_ADDRESS, HOSTNAME = "127.0.0.53", "sandbox"
