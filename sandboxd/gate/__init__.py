"""May this call run: identity, rules, approval, pins, exposure and idempotency."""
