"""A reply on a SinkCache, where no prompt is too long and the context never ends."""

from dataclasses import replace

from minillm.decoding.passes import prefill
from minillm.decoding.reply import Reply, Rules
from minillm.decoding.sampling import Sampling
from minillm.model import Feed
from minillm.model.sinks import SinkCache

PIECES_PER_WINDOW = 8  # A piece evicts for all its tokens at once, so its first one sees a window that much shorter.


class EndlessReply(Reply):
    def __init__(self, rules: Rules, prompt: list[int], cache: SinkCache, sampling: Sampling) -> None:
        # Guessed tokens would evict real ones.
        super().__init__(replace(rules, drafts=False), 0, prompt, cache, sampling, None)
        n_read = cache.rewind(prompt[:-1] if all(hook.scope == "decode" for hook in rules.hooks) else [])
        while n_read < len(prompt) - 1:
            count = max(cache.capacity - len(cache), cache.window // PIECES_PER_WINDOW, 1)
            feed = Feed.after(cache, prompt[n_read : min(n_read + count, len(prompt) - 1)], prompt=-1)
            prefill(rules.model, [replace(feed, decode_from=feed.end)], rules.hooks)
            n_read += len(feed.ids)

    @property
    def is_full(self) -> bool:
        return False

    def backlog(self) -> Feed:
        return Feed(self.cache, [], len(self.cache), len(self.cache), len(self.cache))

    def next_feed(self, longest_draft: int) -> Feed:
        return Feed.after(self.cache, (self.tokens or self.prompt)[-1:], self.index)
