"""The compiled calls that a network keeps."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from xpnn.runtime.compiled import CompiledCall

MOST_CALLS, MOST_BYTES = 64, 1 << 28
_ROWS_SPARED = 4

Recorded = TypeVar("Recorded", bound=CompiledCall)


class CallCache(dict[Any, Any]):
    """A caller pops a call and puts it back after use, so the longest unused comes first.

    Another thread meanwhile finds none, and records its own. So the cache needs no lock.
    """

    def record(self, make: Callable[[], Recorded]) -> Recorded:
        """A new call, which there is room to put in. If memory runs out, all the others go."""
        call = None
        with contextlib.suppress(MemoryError) if self else contextlib.nullcontext():
            call = make()
        if call is None:
            self.clear()
            call = make()
        self._make_room(call.nbytes)
        return call

    def _make_room(self, size: int) -> None:
        """The latest calls for one row go last, since they have the most to lose."""
        calls = self.copy()
        rows = [key for key, call in calls.items() if call.signature.rows == 1][-_ROWS_SPARED:]
        sizes = [size, *(call.nbytes for call in calls.values())]
        # A fit takes turns with a full batch, a last one, and one for validation.
        excess = sum(sizes) - max(MOST_BYTES, 3 * max(sizes))
        for key in sorted(calls, key=rows.__contains__):
            if excess > 0 or len(self) >= MOST_CALLS:
                self.pop(key, None)
                excess -= calls[key].nbytes

    def drop_updates(self) -> None:
        for key, call in self.copy().items():
            if call.update is not None:
                self.pop(key, None)
