"""Many mixed calls under faults, to show that nothing is wrong, lost or left behind."""
