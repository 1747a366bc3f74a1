"""What can be called, and how each kind of tool is run."""
