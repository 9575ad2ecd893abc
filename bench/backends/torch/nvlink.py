"""Which of this machine's GPUs are joined by NVLink."""

import pynvml


def peers_of(uuid: str) -> list[str] | None:
    """Their UUIDs; None where the driver does not say."""
    try:
        pynvml.nvmlInit()
        own = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            other
            for handle in handles
            if (other := pynvml.nvmlDeviceGetUUID(handle)) != uuid
            and pynvml.nvmlDeviceGetP2PStatus(own, handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            == pynvml.NVML_P2P_STATUS_OK
        ]
    except pynvml.NVMLError:
        return None
