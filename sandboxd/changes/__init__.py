"""Change sets: what a call wrote under its `overlay` grants, held back from the host."""
