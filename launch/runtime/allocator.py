"""How much memory this process has allocated, on a GPU or on a CPU."""

import ctypes

import psutil
import torch

# The numbers of two of glibc's `mallopt` settings.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, or a step on a CPU would fault every page in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


def peak_memory(device: torch.device) -> int:
    """The most bytes in use since the process began, or since `reset_peak_memory`.

    On a CPU this needs `keep_freed_memory`: a process that returns nothing has its peak still resident.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def reset_peak_memory(device: torch.device) -> None:
    """Release the memory that is cached but unused, and start the peak again from what is in use now."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
