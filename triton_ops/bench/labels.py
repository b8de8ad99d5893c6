"""Text from a results file or from a user, on its way to a terminal or a page."""


def printable(text: str) -> str:
    """A user's text, with its control characters spelled out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def label_of(text: str) -> str:
    """Short enough for a chart."""
    text = printable(text)
    return text if len(text) <= 100 else text[:97] + "..."
