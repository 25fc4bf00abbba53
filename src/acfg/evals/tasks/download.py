"""Dream's planning files (Apache 2.0), fetched once from a pinned commit and checked against their checksums."""

import os
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from acfg.util.writing import write_text

BASE_URL = "https://raw.githubusercontent.com/DreamLM/Dream/fac0a7f2664b4adf0925fe682b7866923fa2d62b/eval/data"
MAX_BYTES = 2**20
CHECKSUMS = {
    "cd3_test.jsonl": "14f727ff203f34f7ddcc05108c95f06414ff1baaa6f8e268c6c72699ec08e389",
    "cd4_test.jsonl": "c55f37ac962491a1bd9372885827297d22378dcdbb962392dad0747828b2fd39",
    "cd5_test.jsonl": "a032617b369385373040e68e4c003bb143894ade669a0da2f0ad1f78e85e2eef",
    "sudoku_4x4_4.jsonl": "e31e11b8af41745fe369ab518c408787d94c720bfa1ce1399e78fb8f3410f9a3",
    "sudoku_4x4_5.jsonl": "7fd5682cd53466ce463d6ec51145832eb7fded72a198fce7b658eb747c5e25c5",
    "sudoku_4x4_6.jsonl": "56b0729a5333c79eb09812d9e001db07147e107bf0cd03eac0ab47cdfa4a503e",
    "sudoku_4x4_7.jsonl": "066da0facc54b7114882c51650a2f2ca700020a68c1ffe1cc698c3f11ca37412",
    "sudoku_4x4_8.jsonl": "e18c0298bd4eda3c5dd11d578a6c73375a9bbf052e30976c6e942ca6175389cd",
    "sudoku_4x4_9.jsonl": "6686e8f8f578e60740fcecd023bc3250b6e1b1a8a7e4472ab70bbeb2521a85a4",
    "sudoku_4x4_10.jsonl": "3f5ceb59a1b2ebca3fa1ca4e4b6c2cfee2818c274e1c66a030148799413151cc",
    "sudoku_4x4_11.jsonl": "de384d57346e5377395f14cbdb5bac346a60250c0ecc5dfeee2a1cf0ac827ef9",
    "sudoku_4x4_12.jsonl": "b558a8a803fcb973a8a37e0b84e0e61cd7f3a188062264aaa4976f3546f7055f",
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "acfg"


def fetch(name: str) -> Path:
    cache = cache_folder()
    path, url = cache / name, f"{BASE_URL}/{name}"
    if path.exists() and sha256(path.read_bytes()).hexdigest() == CHECKSUMS[name]:
        return path
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read(MAX_BYTES)
    except (OSError, HTTPException) as error:
        raise ValueError(
            f"could not download {url} ({error}): put it in planning/ under --data-dir, "
            "or run --tasks planning_generated, which needs no data"
        ) from None
    if sha256(content).hexdigest() != CHECKSUMS[name]:
        raise ValueError(f"{url} does not have the expected checksum, so it was not used")
    cache.mkdir(parents=True, exist_ok=True)
    write_text(path, content.decode())
    return path
