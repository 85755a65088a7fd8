"""torchrun, with its store on 127.0.0.1 alone. Left to itself it listens on every interface."""

import socket
import sys

import torch.distributed as dist
from torch.distributed.run import main, parse_args

if __name__ == "__main__":
    sys.argv[1:1] = ["--master-addr=127.0.0.1", "--monitor-interval=0.1"]
    options = parse_args(sys.argv[1:])
    if options.node_rank == 0:  # torchrun shares a server that its process already has on that port
        port = options.master_port
        listener = socket.create_server(("127.0.0.1", port)).detach()
        store = dist.TCPStore("127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=listener)
    main()
