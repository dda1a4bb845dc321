"""Folders with the shapes of the trained models that recipes start from, and zeros for weights."""

import json
import math
import os

from longcarry.configs.pretrained import model_of
from longcarry.data.tokenizer.spec import SPEC, bytes_spec
from longcarry.model.weights import shapes_of

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SOURCES = {
    "qwen2-0.5b-staged": dict(zip(SIZES, (151936, 896, 4864, 24, 14), strict=True))
    | {"model_type": "qwen2", "num_key_value_heads": 2, "rope_theta": 1e6, "max_position_embeddings": 131072},
    "smollm2-135m-staged": dict(zip(SIZES, (49152, 576, 1536, 30, 9), strict=True))
    | {"model_type": "llama", "num_key_value_heads": 3, "rope_theta": 1e5, "max_position_embeddings": 8192},
}


def write_hollow(path, beginning, size):
    """The rest of the file is zeros, which take no room on the disk."""
    path.write_bytes(beginning)
    os.truncate(path, size)


def write_zeros(path, shapes):
    """A safetensors file of fp32 tensors. Returns what comes before the zeros."""
    places = {}
    end = 0
    for name, shape in shapes.items():
        begin = end
        end += 4 * math.prod(shape)
        places[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [begin, end]}
    header = json.dumps(places).encode()
    header += b" " * (-len(header) % 8)
    beginning = len(header).to_bytes(8, "little") + header
    write_hollow(path, beginning, len(beginning) + end)
    return beginning


def source_for(recipe, folder):
    """The keys that have a recipe start from such a folder, if it starts from a trained model at all."""
    if recipe not in SOURCES:
        return []
    fields = SOURCES[recipe] | {"tie_word_embeddings": True}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / SPEC).write_bytes(bytes_spec())
    write_zeros(folder / "model.safetensors", shapes_of(model_of(fields, recipe)))
    return [f"model.init_from={folder}"]
