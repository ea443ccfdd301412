"""Deployment records on the user's machine."""
