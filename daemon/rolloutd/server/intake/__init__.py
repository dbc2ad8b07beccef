"""The first stage: sockets, who may use them, and checking what comes over them."""
