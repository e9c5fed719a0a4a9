"""How many values a JSON document holds, found without parsing it.

A value of two bytes can take a hundred times that once parsed, so a document's length says little of its cost. Every
value but the outermost follows a comma or an opening bracket, and those marks are what is counted. An empty array or
object therefore counts twice.
"""

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b",[{"))
_SLICE_BYTES = 2**16  # bounds the memory that counting takes, and the time for which it holds the GIL


def estimate_values(data: bytes, start: int, stride: int) -> int:
    """From a sample, in which marks inside strings count too."""
    return stride * _marks(data[start::stride])


def count_values(data: bytes, most: int) -> int:
    """Exact, but it stops once it is past `most`."""
    count = 0
    in_string = False
    open_escape = b""  # a backslash whose character is in the next slice
    for start in range(0, len(data), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        if in_string and data.find(b'"', start, end) < 0 and not data.endswith(b"\\", start, end):
            open_escape = b""
            continue  # the middle of an image, say
        piece = open_escape + data[start:end]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')  # by turns outside a string and inside one
        count += _marks(b"".join(parts[int(in_string) :: 2]))
        if count > most:
            break
        if len(parts) % 2 == 0:
            in_string = not in_string
    return count


def may_exceed(data: bytes, most: int) -> bool:
    """In valid JSON each value takes two bytes or more, so a short document needs no counting."""
    return len(data) > 2 * most


def _marks(data: bytes) -> int:
    return len(data.translate(None, _ALL_BUT_MARKS))
