"""Reads the names of modules and of config keys, which are all that a checkpoint says of them."""

import bisect
import re

_SYNONYMS = {
    **dict.fromkeys(("visual", "image", "img", "vit"), "vision"),
    **dict.fromkeys(("speech", "sound"), "audio"),
    **dict.fromkeys(("language", "llm"), "text"),
}
MODALITIES = frozenset({"vision", "audio", "video"})


def words_in(name: str) -> list[str]:
    """`"model.visualEncoder.0"` gives `["model", "vision", "encoder"]`."""
    found = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
    return [_SYNONYMS.get(word, word) for word in found]


def split_at_layer(module: str) -> tuple[str, int | None, str]:
    """`"model.layers.3.mlp"` gives `("model.layers", 3, "mlp")`."""
    match = re.fullmatch(r"(?:(.*?)\.)??(\d+)(?:\.(.*))?", module)
    return (match[1] or "", int(match[2]), match[3] or "") if match else (module, None, "")


def names_under(module: str, sorted_names: list[str]) -> list[str]:
    """The names inside a module, found without going through the rest."""
    # They all sort between these two, since "/" is the character after ".".
    start, stop = (bisect.bisect_left(sorted_names, module + end) for end in "./")
    return sorted_names[start:stop]


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())
