"""Works out what the sandbox had to do with a failure, and what would fix it."""
