"""Change sets: what a call wrote under its `overlay` grants, kept until the user applies it."""
