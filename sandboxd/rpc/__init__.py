"""The wire: generated code, and conversion to and from it."""
