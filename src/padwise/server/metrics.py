"""What `/metrics` shows."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from padwise.server.wire.encoding import InputTally


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, **labels: Sequence[str]) -> Counter:
            made = Counter(f"padwise_{name}", meaning, list(labels), registry=registry)
            for values in labels.values() if len(labels) == 1 else ():
                for value in values:  # so that a rate sees the first event
                    made.labels(value)
            return made

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"padwise_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"padwise_{name}", meaning, buckets=buckets, registry=registry)

        self.responses = counter("responses", "Responses to POST requests.", status=["200"])
        self.tokens = counter("tokens", "Tokens read and written.", direction=["in", "out"])
        self.unk_tokens = counter("unk_tokens", "Of those, UNK tokens.", direction=["in", "out"])
        self.characters = counter("characters", "Characters of input text.")
        self.lost_characters = counter("lost_characters", "Of those, the ones that became UNK or were dropped.")
        self.control_text = counter("control_text", "Control tokens that input spelled, and that were kept as text.")
        self.inputs_cut = counter("inputs_cut", "Inputs that were cut to the maximum length.")
        self.finished = counter("finished", "Generated sequences.", reason=["stop", "length", "cancelled", "error"])
        self._batch_tokens = counter(
            "batch_tokens", "Each batch's tokens, and its slots if it were padded.", kind=["real", "padded"]
        )
        self._batch_size = histogram("batch_size", "Sequences in a batch.", [2**n for n in range(9)])
        self.first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival.", [2.0**n for n in range(-6, 8)]
        )
        self.requests = gauge("requests", "Requests in the server.")
        self.queue_depth = gauge("queue_depth", "Sequences that wait for a place in a batch.")
        self.cache_use = gauge("cache_use_ratio", "The share of the KV cache that is in use.")

    def count_inputs(self, tally: InputTally) -> None:
        self.tokens.labels("in").inc(tally.tokens)
        self.unk_tokens.labels("in").inc(tally.unk_tokens)
        self.inputs_cut.inc(tally.inputs_cut)
        self.characters.inc(tally.characters)
        self.lost_characters.inc(tally.lost_characters)
        self.control_text.inc(tally.control_text)

    def count_batch(self, lengths: Sequence[int]) -> None:
        if lengths:
            self._batch_size.observe(len(lengths))
            self._batch_tokens.labels("real").inc(sum(lengths))
            self._batch_tokens.labels("padded").inc(len(lengths) * max(lengths))
