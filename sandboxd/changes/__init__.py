"""Change sets: a call's `overlay` writes and held files, kept until the user applies them."""
