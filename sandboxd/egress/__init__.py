"""The network gateway, through which all of a sandbox's traffic passes."""
