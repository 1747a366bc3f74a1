"""What a sandbox may reach, and the decisions that follow from that. No I/O."""
