"""The work behind `sandboxd setup`."""
