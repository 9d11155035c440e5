"""The only code that sees the whole config: it puts the parts together for each command."""
