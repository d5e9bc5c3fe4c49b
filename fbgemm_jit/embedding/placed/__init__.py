"""Tables that lie outside the device's memory: in the host's, behind a cache, or in a file."""
