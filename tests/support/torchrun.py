"""The real torchrun, with two ranks: python torchrun.py SCRIPT [ARGUMENT ...]

Its store would listen on every interface, so one that listens on 127.0.0.1 is made first, and it joins that.
"""

import gc
import socket
import sys

if __name__ == "__main__":
    gc.disable()  # It only waits, and would spend a second on collecting PyTorch's modules.
    from torch.distributed import TCPStore, run

    gc.freeze()
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    run.main(["--nproc-per-node=2", *address, *sys.argv[1:]])
