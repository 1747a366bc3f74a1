"""The work behind `add`, `import`, `profile` and `doctor`."""
