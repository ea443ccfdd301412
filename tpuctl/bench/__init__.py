"""Measuring an endpoint, and saving, showing and comparing the results."""
