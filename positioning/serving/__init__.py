"""Live positioning: a tracker subscribed to the bridge, and an HTTP server in another process."""
