"""The clean run, the corrupted runs, and runs that restore a part of the first within the second."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze
from minillm.analysis.tracing.targets import first_dependent
from minillm.decoding import Record, Rerun, log_probs_from, record_many, rerun_many
from minillm.hooks import Hook, Site, Where
from minillm.text import Tokenizer

RECORDED: list[Site] = ["heads", "attn_out", "resid_mid", "mlp_out", "resid"]


class Runs:
    """One fact's clean run and its noisy runs, recorded so that parts of them can be run again.

    They measure one token of the target: the first that depends on the subject. `cloze` is the test of that token.
    """

    def __init__(self, clean: Record, tokenizer: Tokenizer, whole: Cloze, noise: Tensor) -> None:
        """`clean` records `whole.ids` at RECORDED. `noise` [sample, subject token, W] is added to the embeddings."""
        self.model = clean.call.model
        self.clean = clean
        self.noisy = self._record_noisy(whole, noise)

        finals = torch.cat([record["resid", -1][-len(whole.target) :] for record in (clean, *self.noisy)])
        log_probs = log_probs_from(self.model, finals, whole.target * (1 + len(noise)))
        probabilities = log_probs.double().exp().view(-1, len(whole.target))  # [run, target token]
        losses = probabilities[0].log() - probabilities[1:].mean(0).log()
        self.place = first_dependent(tokenizer, whole.target, losses.tolist())
        self.cloze = whole.at(self.place)
        if self.cloze.ids != whole.ids:  # Every rerun goes to the end of its record, so later tokens would cost more.
            self.noisy = self._record_noisy(self.cloze, noise)

        self.p_clean = float(probabilities[0, self.place])
        self.p_by_sample = probabilities[1:, self.place]
        self.p_corrupt = float(self.p_by_sample.mean())

    @torch.no_grad()
    def restored(
        self,
        site: Site,
        spans: Sequence[range],
        windows: Sequence[range],
        *,
        head: int | None = None,
        severed: Site | None = None,
    ) -> Tensor:
        """Return [sample, span, window]: the traced token's probability with `site` clean at those tokens and layers.

        With `head`, only that head is restored. `severed` is a site that stays corrupted at those tokens in every
        layer above the window.
        """
        cells = list(product(range(len(self.noisy)), spans))  # Each is a noisy run with a span to restore.
        reruns = [Rerun(self.noisy[run], span.start, 1) for run, span in cells]
        span_stops = torch.tensor([span.stop for _, span in cells], device="cpu")
        own_runs = torch.tensor([run for run, _ in cells], device="cpu")

        def restore_hook(held: Site, layers: range, is_clean: bool) -> Hook:
            """Return a hook that sets each cell's span back to the clean run's values, or to its own noisy run's."""

            def hold(x: Tensor, where: Where) -> None:
                cell, position = where.prompts.cpu(), where.positions.cpu()
                rows = (position < span_stops[cell]).nonzero()[:, 0]  # A rerun starts with its span.
                if is_clean:
                    source = self.clean[held, where.layer][position[rows]]
                else:
                    by_run = torch.stack([record[held, where.layer] for record in self.noisy])
                    source = by_run[own_runs[cell[rows]], position[rows]]
                part = slice(None) if head is None else head
                x[rows, part] = source[:, part]

            return Hook(held, hold, layers)

        def hooks_for(window: range) -> list[Hook]:
            above = range(window.stop, self.model.config.n_layers)
            severing = [restore_hook(severed, above, is_clean=False)] if severed else []
            return [restore_hook(site, window, is_clean=True), *severing]

        hook_sets = list(map(hooks_for, windows))
        by_window = torch.stack(list(map(self._probabilities, rerun_many(reruns, hook_sets))), dim=-1)
        return by_window.view(len(self.noisy), len(spans), len(windows))

    def _record_noisy(self, cloze: Cloze, noise: Tensor) -> list[Record]:
        noise = noise.to(self.model.device)

        def corrupt(x: Tensor, where: Where) -> Tensor:
            return x + noise[where.prompts, where.positions - cloze.subject.start]

        hook = Hook("embed", corrupt, tokens=cloze.subject)
        return record_many(self.model, [cloze.ids] * len(noise), sites=RECORDED, hooks=hook)

    def _probabilities(self, final: Tensor) -> Tensor:
        """Return the traced token's probability in each run, from their last residual streams."""
        return log_probs_from(self.model, final, self.cloze.target * len(final)).double().exp()
