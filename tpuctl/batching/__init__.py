"""Answering a file of requests, each exactly once, on servers that come and go."""
