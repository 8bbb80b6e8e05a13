"""Guessing the next tokens by finding the latest ones earlier in the text. The model then checks the guess."""

LONGEST_DRAFT = 15  # with the token before it, one vector of the CPU kernels
LONGEST_MATCH = 8


class Drafter:
    def __init__(self, prompt: list[int]) -> None:
        self.text = "".join(map(chr, prompt))  # a character a token, so that str.rfind does the searching
        self.shortest_match = 2  # grows while guesses miss, since each miss costs a little

    def add(self, token: int) -> None:
        self.text += chr(token)

    def guess(self, limit: int) -> list[int]:
        text, source, matched = self.text, 0, 0
        for length in range(self.shortest_match, LONGEST_MATCH + 1):
            if (found := text.rfind(text[-length:], 0, -1)) < 0:
                break
            source, matched = found + length, length
        count = min(limit, LONGEST_DRAFT, 3 * (matched - 1))
        # Going round covers a source so recent that the guess runs into itself.
        return [ord(text[source + i % (len(text) - source)]) for i in range(count)]

    def learn(self, n_accepted: int) -> None:
        self.shortest_match = 2 if n_accepted else min(self.shortest_match + 1, LONGEST_MATCH // 2)
