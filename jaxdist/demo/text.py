"""Reading a text and cutting it into examples."""

import codecs
import dataclasses
import pathlib

import numpy as np

CONTEXT = 12
MIN_BYTES = 2000
_HELD_OUT_SHARE = 0.04
_MAX_HELD_OUT = 20_000

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: pathlib.Path | None) -> bytes:
    """The file's text, or Python's own help topics, as bytes with Unix line ends.

    UTF-16 and UTF-32 become UTF-8. Any other encoding stays as it is, which suits a byte model.
    """
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give the path of a text file."
        ) from None
    if encoding := _unicode_encoding(raw):
        raw = raw.decode(encoding, errors="replace").encode()
    text = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if len(text) < MIN_BYTES:
        problem = f"is too short, at {len(text)} bytes" if text else "is empty"
        raise ValueError(f"{path} {problem}. Give a file of {MIN_BYTES} bytes or more.")
    return text


def _unicode_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    # Without a mark, wide encodings show in where their zero bytes fall.
    zeros = [raw[offset::4].count(0) for offset in range(4)]
    if sum(zeros) <= len(raw) / 100:
        return None
    if min(zeros[2:]) > len(raw) / 4.4:
        return "utf-32-le" if zeros[0] < len(raw) / 8 else "utf-32-be"
    if min(zeros[:2]) > len(raw) / 4.4:
        return "utf-32-be"
    return "utf-16-le" if sum(zeros[1::2]) > sum(zeros[::2]) else "utf-16-be"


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
