"""Thin commands, one error handler, and rendering. Heavy imports stay inside the commands."""
