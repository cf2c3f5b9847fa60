"""The answer to a request for embeddings."""

import base64
from collections.abc import Callable
from typing import Any

from tensorbit.models import tasks
from tensorbit.serve.requests import Embedding, one_or_many


def embed(model: Any, asked: Embedding, name: str, dropped: Callable[[], bool]) -> dict[str, Any]:
    model.require(tasks.EMBEDDINGS)
    from tensorbit.runtime import encoders

    rows = one_or_many(asked.input)
    rows = [encoding.ids for encoding in model.encoder.encode(rows)] if isinstance(rows[0], str) else rows
    encoders.require_fit(model.encoder, rows)
    data: list[dict[str, Any]] = []
    while len(data) < len(rows) and not dropped():
        for vector in encoders.predict(model.engine, [(x, [0] * len(x)) for x in rows[len(data) :][: encoders.BATCH]]):
            value = base64.b64encode(vector.data).decode() if asked.encoding_format == "base64" else vector.tolist()
            data.append({"object": "embedding", "index": len(data), "embedding": value})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, rows)))
    return {"object": "list", "model": name, "data": data, "usage": usage}
