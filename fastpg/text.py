"""Reports that any console can print."""

SPELLINGS = str.maketrans(
    {"γ": "gamma", "λ": "lambda", "−": "-", "∇": "grad ", "≤": "<=", "≥": ">="}
)


class Text(str):
    """Text with mathematics in it. It prints with those symbols spelt out, as cp1252 needs."""

    __slots__ = ()

    def __str__(self) -> str:
        return self.translate(SPELLINGS)
