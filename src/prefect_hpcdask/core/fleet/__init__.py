"""One pool's jobs and workers: `Tracker` follows them, and `Steering` decides about them."""
