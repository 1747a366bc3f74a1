"""What runs inside a sandbox, with a tool's rights, to make a memory image and to resume it."""
