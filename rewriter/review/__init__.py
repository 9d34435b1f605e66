"""Shows people what the event log holds."""
