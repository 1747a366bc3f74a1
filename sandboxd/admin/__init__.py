"""The work behind the commands that set sandboxd up, tune it and report on it."""
