"""The writes from which the record is derived."""


class WriteLog:
    """What has been written since the reader last cleared these lists, in raw strings."""

    def __init__(self) -> None:
        # The key, and the alternating names and values, of each write to a hash's fields.
        self.fields: list[tuple[str, tuple[str, ...]]] = []
        # The key and the name of each field that was deleted from a hash.
        self.deleted_fields: list[tuple[str, str]] = []
        # The key, and the alternating names and values, of each entry added to a stream.
        self.entries: list[tuple[str, tuple[str, ...]]] = []
        # The key and the member of each insert into a list or a sorted set, and the key and
        # the last contents of each hash that was deleted.
        self.changes: list[tuple[str, str | dict[str, str]]] = []

    def clear(self) -> None:
        self.fields.clear()
        self.deleted_fields.clear()
        self.entries.clear()
        self.changes.clear()
