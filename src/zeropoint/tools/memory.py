"""How much memory this process holds."""

import gc
import re
from pathlib import Path

_MAPPING = re.compile(r"^[0-9a-f]+-[0-9a-f]+ (.*)\n(?:.*\n)*?Rss: +(\d+) kB", re.MULTILINE)
_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$")


def resident_bytes() -> int | None:
    """Resident memory without shared libraries, which all models share. None but on Linux."""
    gc.collect()
    try:
        mappings = Path("/proc/self/smaps").read_text(errors="replace")
    except OSError:
        return None
    return 1024 * sum(
        int(kb) for what, kb in _MAPPING.findall(mappings) if not _LIBRARY.search(what)
    )
