"""torchrun, with its store on the rendezvous address alone. Takes torchrun's own arguments."""

import socket
from urllib.parse import urlsplit

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]


def main() -> None:
    arguments = run.parse_args(None)
    endpoint = urlsplit(f"//{arguments.rdzv_endpoint}")
    assert endpoint.hostname and endpoint.port
    # torchrun finds this one and shares it. Its own would listen on every interface.
    store = _open_store(endpoint.hostname, endpoint.port) if arguments.node_rank == 0 else None
    run.run(arguments)
    del store


def _open_store(host: str, port: int) -> TCPStore:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    descriptor = socket.create_server((host, port), family=family).detach()
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=descriptor)


if __name__ == "__main__":
    main()
