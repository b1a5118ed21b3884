"""Finds files that a bad disk or a broken copy has damaged. It is no defence against someone who edits them."""

import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError, safe_open

BLOCK_BYTES = 2**20
THREADS = 4  # zlib releases the GIL, and large models come in several files


def checksum(path: Path) -> str:
    """The size and CRC-32, which is the standard library's fastest hash."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def checksums(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor(THREADS) as threads:
        return dict(zip(files, threads.map(checksum, files.values()), strict=True))


def is_well_formed(path: Path) -> bool:
    """For a file with no checksum. This finds one that was cut short, but not every changed byte."""
    try:
        match path.suffix:
            case ".parquet":
                pd.read_parquet(path)
            case ".json":
                json.loads(path.read_bytes())
            case ".safetensors":
                safe_open(path, "numpy")
    except (ValueError, OSError, SafetensorError):
        return False
    return True
