"""Disposable sandboxes behind one interface."""
