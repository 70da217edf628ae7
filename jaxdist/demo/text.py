"""Reading a text and cutting it into examples."""

import dataclasses
import pathlib

import numpy as np

CONTEXT = 12
MIN_BYTES = 2000
_HELD_OUT_SHARE = 0.04
_MAX_HELD_OUT = 20_000


def read_text(path: pathlib.Path | None) -> bytes:
    """The file's text, or Python's own help topics, as bytes with Unix line ends.

    UTF-16 and UTF-32 become UTF-8. Any other encoding stays as it is, which suits a byte model.
    """
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        text = plain_text(path.read_bytes(), path)
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give the path of a text file."
        ) from None
    if len(text) < MIN_BYTES:
        problem = f"is too short, at {len(text)} bytes" if text else "is empty"
        raise ValueError(f"{path} {problem}. Give a file of {MIN_BYTES} bytes or more.")
    return text


def plain_text(raw: bytes, path: pathlib.Path | str) -> bytes:
    """`raw`, the contents of `path`, with Unix line ends and any form of Unicode as plain UTF-8."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(raw, preemptive_behaviour=False).best()
    # Which code page an older file has is only a guess, and a wrong one would change the text.
    if match is not None and match.encoding.startswith("utf"):
        raw = str(match).encode()
    elif match is None and b"\0" in raw:
        raise ValueError(f"{path} is not plain text. Unpack it, or save it as UTF-8 text.")
    return raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Windows of `CONTEXT` symbols and the one after; the symbols are the bytes that occur."""

    train: np.ndarray
    held_out: np.ndarray
    symbols: int

    @classmethod
    def of(cls, text: bytes) -> "Corpus":
        raw = np.frombuffer(text, np.uint8)
        present = np.bincount(raw, minlength=256) > 0
        ids = (np.cumsum(present) - 1).astype(np.uint8)[raw]
        cut = len(ids) - min(int(len(ids) * _HELD_OUT_SHARE), _MAX_HELD_OUT)
        train, held_out = (
            np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1)
            for part in (ids[:cut], ids[cut:])
        )
        return cls(train, held_out, int(present.sum()))
