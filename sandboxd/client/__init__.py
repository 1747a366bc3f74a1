"""The Python API. It knows only the wire."""
