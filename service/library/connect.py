"""Chooses the gateway: a server, or a worker inside this process."""

from kernelloop import settings

from ..gateway import Gateway


def open_gateway(server_url: str | None = None, *, warm: bool = False, device: str | None = None) -> Gateway:
    """The given server or `KERNELLOOP_URL`, else one running on this machine, else in-process. Use it in `with`.

    `warm` is for a caller that will judge many attempts. One that is about to judge can name the `device`, so that
    torch is imported for it while the database is opened.
    """
    from ..discovery import find_local_server

    url = server_url or settings.server_url()
    if not url and find_local_server() is None:
        return _in_process(warm, device)
    from ..client.gateway import Client

    return Client(url)


def _in_process(warm: bool, device: str | None) -> Gateway:
    from ..worker.machine import MachinePool

    device_pool = MachinePool(warm=warm)
    try:
        if device is not None:
            device_pool.warm_up(device)
        from .local import LocalGateway

        return LocalGateway(device_pool)
    except BaseException:
        device_pool.close()
        raise
