"""Reading a failed command's log for its first real cause. Pure."""
