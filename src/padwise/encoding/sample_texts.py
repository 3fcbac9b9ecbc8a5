"""Texts to try a tokenizer or a model on."""

# Where tokenizers tend to differ.
SAMPLES = (
    "The quick brown fox doesn't jump; it's 3.14 times TOO lazy!",
    "Steps:\n\n1. Mix 250 g\n2. Bake",
    "In 2024, 1234567 people paid $19.99.",
    "def f(x):\n    return x  # two spaces",
    "Café naïve Straße Ελλάδα Москва",
    "東京 こんにちは 한국어 العربية हिन्दी 🙂",
)
# Plain prose of three lengths.
SENTENCES = (
    "The harbour was quiet that morning, and the boats lay still while the fog lifted slowly over the grey water.",
    "Where is the station?",
    "She added two eggs, stirred the batter and lit the oven.",
)
