"""Import the `webdataset` package without making it import torch.

webdataset imports torch if that is installed, only to derive its datasets from torch's. That costs each process about
2 seconds and 500 MiB, and sharding and indexing run many processes that have no use for it. The package also works
where torch is missing, so a process that has not loaded torch imports it that way.
"""

import importlib
import sys
import threading
from functools import cache
from types import ModuleType

_importing = threading.Lock()


@cache
def load_webdataset() -> ModuleType:
    with _importing:
        if "torch" in sys.modules or "webdataset" in sys.modules:
            return importlib.import_module("webdataset")
        sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to make an import fail
        try:
            return importlib.import_module("webdataset")
        finally:
            # This copy stays private. A later `import webdataset` gets the usual one, whose datasets are torch's.
            del sys.modules["torch"]
            for name in list(sys.modules):
                if name.partition(".")[0] == "webdataset":
                    del sys.modules[name]
