"""Models with real headers and the dimensions of well-known ones. Their weights are holes, which take no disk."""

import json
import math
import struct

from servedeck.backends.agent.installs.site import Site
from servedeck.backends.agent.models import reading
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.operations.models import Place, ReadModel

GIB = 1 << 30
BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "I32": 4}


def dense(layers, hidden, inner, heads, kv_heads, vocabulary, positions=131072, model_type="llama", **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        **more,
    }


LLAMA_8B = dense(32, 4096, 14336, 32, 8, 128256)
LLAMA_70B = dense(80, 8192, 28672, 64, 8, 128256)
H200_MODEL = dense(32, 4096, 14336, 32, 8, 49152, positions=32768)
"""The one in the H200's recordings."""
QWEN3_SMALL = dense(28, 1024, 3072, 16, 8, 151936, 40960, "qwen3", head_dim=128, tie_word_embeddings=True)
GEMMA3_27B = dense(62, 5376, 21504, 32, 16, 262208, model_type="gemma3_text", head_dim=128, sliding_window=1024)
LATENT = dense(27, 2048, 10944, 16, 16, 102400, model_type="deepseek_v2", kv_lora_rank=512, qk_rope_head_dim=64)
DELTA_NET = dense(32, 4096, 12288, 16, 4, 248320, model_type="qwen3_5_text", head_dim=256) | {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def tensors_of(config, dtype="BF16"):
    """A Llama's, as {name: (dtype, shape)}."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = [config["vocab_size"], hidden]
    for layer in range(config["num_hidden_layers"]):
        own = {
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
            "self_attn.q_proj": [queries, hidden],
            "self_attn.k_proj": [keys, hidden],
            "self_attn.v_proj": [keys, hidden],
            "self_attn.o_proj": [hidden, queries],
            "mlp.gate_proj": [inner, hidden],
            "mlp.up_proj": [inner, hidden],
            "mlp.down_proj": [hidden, inner],
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {f"{name}.weight": (dtype, shape) for name, shape in shapes.items()}


def write_safetensors(path, tensors):
    header = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + offset)


def write_model(folder, config, tensors=None, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = tensors or tensors_of(config)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    files = {name: f"model-{index % shards + 1:05d}-of-{shards:05d}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if files[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value):
    """Its GGUF type, and its bytes."""
    if isinstance(value, str):
        return 8, _text(value)
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, bool):
        return 7, struct.pack("<?", value)
    return 4, struct.pack("<I", value)


def write_gguf(path, architecture, keys, sizes, part=0, parts=1):
    """`sizes` has each tensor's bytes, in multiples of 32."""
    keys = {
        "general.architecture": architecture,
        **{f"{architecture}.{name}": value for name, value in keys.items()},
        "split.no": part,
        "split.count": parts,
        "tokenizer.ggml.tokens": [f"t{index}" for index in range(2000)],
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(sizes), len(keys))
    for name, value in keys.items():
        kind, data = _typed(value)
        header += _text(name) + struct.pack("<I", kind) + data
    offset = 0
    for name, size in sizes.items():
        header += _text(name) + struct.pack("<IQIQ", 1, size // 2, 1, offset)
        offset += size
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % 32))
        file.truncate(file.tell() + offset)
    return path


def gguf_8b(path, architecture="llama", **more):
    """32 layers of 128 MiB, and 512 MiB at each end."""
    keys = {"block_count": 32, "context_length": 131072, "embedding_length": 4096}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    sizes = {"token_embd.weight": GIB // 2, "output.weight": GIB // 2}
    sizes |= {f"blk.{layer}.ffn_up.weight": GIB // 8 for layer in range(32)}
    return write_gguf(path, architecture, keys | more, sizes)


def read(path, state, env=None, **options):
    request = ReadModel(str(path), Place(env=env or {}), **options)
    return reading.read_model(Records(str(state)), request, Site())
