"""A Reverb server that says its port, and runs until its standard input closes."""

import socket
import sys

import reverb

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Reverb listens on every interface, so it runs only through tests/ray/isolated")
selectors, limiter = (reverb.selectors.Uniform(), reverb.selectors.Fifo()), reverb.rate_limiters.MinSize(1)
server = reverb.Server([reverb.Table("bench", *selectors, max_size=1 << 30, rate_limiter=limiter)])
print(server.port, flush=True)
sys.stdin.read()
