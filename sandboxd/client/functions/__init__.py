"""`@sandboxed`: finds a function's code, sends it to a sandbox, and checks what comes back."""
