"""A local stand-in for Google's cloud. Only cli/ imports it."""
