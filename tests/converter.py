"""Run llama.cpp's converter on each FOLDER=FILE=SPLITTER, in one process. It has its own copy of the gguf package."""

import json
import sys
from pathlib import Path

HOME = Path(__file__).parent.parent / ".peers/converter"

if __name__ == "__main__":
    sys.path[:0] = [str(HOME), str(HOME / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel

    # Through today's transformers, it would lose the older keys that it looks for.
    ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
    for job in sys.argv[1:]:
        folder, file, splitter = job.split("=")
        TextModel.get_vocab_base_pre = lambda *_, name=splitter: name  # it knows real tokenizers only, by a hash
        sys.argv = ["convert", folder, "--outfile", file, "--outtype", "f16" if "f16" in Path(file).name else "bf16"]
        convert_hf_to_gguf.main()
