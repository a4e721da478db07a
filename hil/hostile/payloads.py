"""JSON that no stream can take."""


def unreadable(event_size: int) -> list[bytes]:
    """All but the first are within the limit on an event's size."""
    room = event_size - 100
    return [
        b'{"n":1,"note":"%b"}' % (b"x" * event_size),
        b"[" * room,
        b'{"note":' * (room // 8),
        b'{"n":1,"note":%b%b}' % (b"[" * (room // 2), b"]" * (room // 2)),
        b'{"n":1,"unread":%b%b}' % (b"[" * (room // 2), b"]" * (room // 2)),
        b'{"n":[%b0]}' % (b"[]," * (room // 3)),
        b'{"n":[%b0]}' % (b"NaN," * (room // 4)),
        b'{"n":%b}' % (b"9" * room),
        b'"' * room,
        b"\xff" * room,
    ]
