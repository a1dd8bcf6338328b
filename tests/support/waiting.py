import time


def eventually(read, timeout=60, interval=0.25):
    """Return the first true value that `read` gives."""
    deadline = time.monotonic() + timeout
    while not (value := read()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(interval)
    return value
