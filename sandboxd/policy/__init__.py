"""The config's schema and the decisions that follow from it. No I/O."""
