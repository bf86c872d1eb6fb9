"""Turning a converted backbone into one that computes in 8 bits. ``docs/engines.md`` says how."""
