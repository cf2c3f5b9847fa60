"""llama.cpp, in its own environment.

llama_cpp.py convert MODEL_FOLDER OUTPUT_FOLDER TYPE...     a bf16 Llama checkpoint as bf16, and in each type
llama_cpp.py restore FILE MODEL_FOLDER OUTPUT               a file's own weights, as a checkpoint's safetensors in fp32
llama_cpp.py speed FILE THREADS PROMPT_TOKENS TOKENS
"""

import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file


def _rotated_heads(name: str, config: dict) -> int | None:
    """llama.cpp rotates neighbours and transformers halves, so these matrices' rows are in another order."""
    return {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}.get(name.split(".")[-2])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict) -> None:
    """SmolLM's, with which llama-imatrix reads the calibration text."""
    tokenizer = json.loads((source / "tokenizer.json").read_text("utf-8"))
    tokens, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokens, key=tokens.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in range(len(tokens))]
    )
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _write_bf16(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, source, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in deserialize((source / "model.safetensors").read_bytes()):
        bits = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        if count := _rotated_heads(name, config):
            bits = bits.reshape(count, 2, -1, bits.shape[1]).transpose(0, 2, 1, 3).reshape(bits.shape)
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 1:
            writer.add_tensor(renamed, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(renamed, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(source: str, output: str, *kinds: str) -> dict[str, str]:
    """Return the file of each type. One that an earlier run made is kept."""
    Path(output).mkdir(parents=True, exist_ok=True)
    files = {kind: f"{output}/{kind}.gguf" for kind in ("bf16", *kinds)}
    unfinished = Path(output, "unfinished.gguf")
    for kind, file in files.items():
        if Path(file).exists():
            continue
        if kind == "bf16":
            _write_bf16(Path(source), unfinished)
        else:
            _quantize(files["bf16"], unfinished, kind)
        unfinished.rename(file)
    return files


def _quantize(source: str, target: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), bytes(target), options):
        sys.exit(f"llama.cpp could not write {kind}")


def restore(file: str, source: str, output: str) -> str:
    config, tensors = json.loads(Path(source, "config.json").read_text()), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, original in deserialize(Path(source, "model.safetensors").read_bytes()):
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(original["shape"])
        if count := _rotated_heads(name, config):
            values = values.reshape(count, -1, 2, values.shape[1]).transpose(0, 2, 1, 3).reshape(values.shape)
        tensors[name] = np.ascontiguousarray(values)
    save_file(tensors, output, {"format": "pt"})
    return output


def speed(file: str, threads: str, prompt: str, tokens: str) -> list[float]:
    """Tokens a second, of the prompt and of greedy decoding. The C interface adds next to nothing."""
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(file.encode(), llama_cpp.llama_model_default_params())
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = int(prompt) + int(tokens) + 1
    options.n_batch = max(options.n_batch, int(prompt))  # which it still reads in passes of its default length
    options.n_threads = options.n_threads_batch = int(threads)
    context = llama_cpp.llama_init_from_model(model, options)

    def feed(ids: list[int]) -> int:
        held = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(held, len(ids))):
            sys.exit("llama.cpp could not decode")
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())

    for warming in (list(range(16)), [0]):
        feed(warming)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    start = time.perf_counter()
    token = feed(list(range(1000, 1000 + int(prompt))))
    began = time.perf_counter()
    for _ in range(int(tokens)):
        token = feed([token])
    return [int(prompt) / (began - start), int(tokens) / (time.perf_counter() - began)]


print(json.dumps({"convert": convert, "restore": restore, "speed": speed}[sys.argv[1]](*sys.argv[2:])))
