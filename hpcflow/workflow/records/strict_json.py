"""JSON without NaN and Infinity, which many parsers refuse."""

from __future__ import annotations

import json
import re
from typing import Any


def strict_json(content: Any, **options: Any) -> str:
    """JSON that any parser reads: NaN is null, and infinity is 1e999, which reads back as infinity."""
    text = json.dumps(content, **options)
    if "NaN" not in text and "Infinity" not in text:
        return text
    words = {"NaN": "null", "Infinity": "1e999"}
    return re.sub(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity', lambda found: words.get(found[0], found[0]), text)
