"""T5's span corruption. See it with: batchspool inspect examples/span_corruption.toml"""

import numpy as np

from batchspool.producers import CorpusProvider, schema, steps


class SpanCorruption(CorpusProvider):
    """The input has a sentinel in place of each noise span, and the target in place of each clean one."""

    def setup(self):
        for length in range(2 * self.config.block_size, 1, -1):  # The longest whose input fits.
            noise = max(1, round(0.15 * length))
            spans = max(1, round(noise / 3))
            if length - noise + spans + 1 <= self.config.block_size:
                break
        self.length, self.noise, vocabulary = length, noise, self.corpus.vocabulary
        self.sentinels = [vocabulary.id_of(f"<extra_id_{n}>") for n in range(spans)]
        self.rows = {split: len(self.text_of(split, length)) // length for split in self.split_names}

    def build_meta(self):
        marks = len(self.sentinels) + 1
        inputs, labels = (("int64", n + marks) for n in (self.length - self.noise, self.noise))
        fields = schema(input_ids=inputs, labels=labels)
        return super().build_meta() | {"rows_per_epoch": self.rows, "batch_schema": fields}

    def sample_file(self, request):
        text, length, spans = self.text_of(request.split), self.length, len(self.sentinels)
        numbers = steps.epoch_order(request, self.rows[request.split])
        rows = steps.cut_windows(text, length * numbers, length)
        clean = steps.partition(request.rng, request.rows, length - self.noise, spans)
        noise = steps.partition(request.rng, request.rows, self.noise, spans)
        lengths = np.stack([clean, noise], 2).reshape(request.rows, -1)
        is_noise, end = np.arange(2 * spans) % 2 == 1, text.vocabulary.ids["eos"]
        return {
            "input_ids": steps.replace_spans(rows, lengths, is_noise, self.sentinels, end),
            "labels": steps.replace_spans(rows, lengths, ~is_noise, self.sentinels, end),
        }
