"""What the commands do, as sequences of steps. Emits events and never prints."""
