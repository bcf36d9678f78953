"""A log that keeps its lines."""

from plugbox.log import Log


class Recorded(Log):
    def __init__(self, lines=None, **fields):
        super().__init__(**fields)
        self.lines = [] if lines is None else lines

    def bind(self, **fields):
        return Recorded(self.lines, **self.fields | fields)

    def enabled(self, level):
        return True

    def several(self, level, event, rows):
        self.lines += [{"level": level, "event": event} | self.fields | fields for fields in rows]
