"""A service: replicas behind HAProxy on a controller VM, and the loop there that looks after them."""
