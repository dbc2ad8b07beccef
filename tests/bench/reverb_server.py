"""A Reverb server that says its port, and runs until its standard input closes."""

import socket
import sys

import reverb

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Reverb listens on every interface, so it runs only through tests/ray/isolated")
selectors, limiter = (reverb.selectors.Uniform(), reverb.selectors.Fifo()), reverb.rate_limiters.MinSize(1)
table = reverb.Table("bench", *selectors, max_size=int(sys.argv[1]), rate_limiter=limiter)
server = reverb.Server([table, reverb.Table.queue("queue", 1 << 20)])
print(server.port, flush=True)
sys.stdin.read()
