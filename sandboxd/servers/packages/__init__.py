"""Resolves and downloads the packages of `npx` and `uvx` servers."""
