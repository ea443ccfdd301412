"""For each kind of server: pure builders of its command line and its readiness checks."""
