"""Running a user's Python on a TPU: what is shipped, and following it to its end."""
