"""Work for a job that needs no model."""

from padwise.jobs.entry import facts_of


class Labelling:
    """Gives each row what `label_of` makes of it, and is interrupted at one."""

    def __init__(self, label_of, stops_at=None):
        self.label_of, self.stops_at = label_of, stops_at

    def __call__(self, rows):
        for row in rows:
            if row.number == self.stops_at:
                raise KeyboardInterrupt
            counts = {"tokens": [1, 0], "unk_tokens": [0, 0], "is_cut": False, "error": None}
            yield {**facts_of(row, answers_are_chats=True), "result": {"label": self.label_of(row)}, **counts}
