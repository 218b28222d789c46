import gc

import pytest


@pytest.fixture(autouse=True)
def without_old_clients():
    """Collect earlier tests' Dask clients now, and not while a new one starts.

    Dask holds one lock while it waits for a new loop's thread, and a client's finalizer takes the
    same lock. If the collector runs that finalizer in the new thread, the start times out.
    """
    gc.collect()
    gc.freeze()  # The next collection then skips what is left, which takes most of its time.
