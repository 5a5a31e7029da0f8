"""What a misspelt name was probably meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches

LISTED = 12


def suggest(name: object, known: Iterable[object], likeness: float = 0.6) -> str:
    """The end of a message about an unknown name: the closest known name, or else a list of the choices.

    `likeness` is the least share of letters that two names must have in common. A name with two neighbouring letters
    swapped always matches.
    """
    choices = {str(choice).lower(): str(choice) for choice in known}
    word = str(name).lower()[:100]
    swapped = (word[:k] + word[k + 1] + word[k] + word[k + 2 :] for k in range(len(word) - 1))
    close = [other for other in (word, *swapped) if other in choices]
    if close := close or get_close_matches(word, choices, n=1, cutoff=likeness):
        return f"; did you mean '{choices[close[0]]}'?"
    if not choices:
        return ""
    return "; expected one of " + ", ".join(list(choices.values())[:LISTED]) + ", ..." * (len(choices) > LISTED)
