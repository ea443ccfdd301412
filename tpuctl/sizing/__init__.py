"""Estimating a server's speed, and finding the cheapest way to serve a load."""
