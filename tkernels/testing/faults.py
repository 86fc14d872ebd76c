"""What running or auditing a kernel can raise."""


class KernelFault(RuntimeError):
    """A kernel did something that is undefined on a GPU."""


class OutOfBounds(KernelFault, IndexError):
    """A kernel reached outside a tensor."""


class DeviceAssertion(IndexError, RuntimeError):
    """A `tl.device_assert` failed: an IndexError as on the CPU, a RuntimeError as on a GPU."""
