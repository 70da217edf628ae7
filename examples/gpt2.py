"""GPT-2 in plain JAX, without dropout, read from and written to Hugging Face's file layout."""

import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

FILES = ("config.json", "model.safetensors", "tokenizer.json")
LAYER = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
# Other values would load without complaint and give wrong logits.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def logits(config, params, tokens):
    """Scores for the token after each of `tokens` [batch, length], as [batch * length, vocabulary].

    Activations stay flat, since the CPU's fast matrix products are the two-dimensional ones.
    """
    batch, length = tokens.shape

    def affine(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"][None]

    def norm(name, x):
        x = x - x.mean(1, keepdims=True)
        x *= jax.lax.rsqrt((x * x).mean(1, keepdims=True) + config["layer_norm_epsilon"])
        return x * params[f"{name}.weight"][None] + params[f"{name}.bias"][None]

    def attend(x):
        heads = x.reshape(batch, length, 3, config["n_head"], -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        return mixed.reshape(batch * length, -1)

    x = params["wte.weight"][tokens] + params["wpe.weight"][None, :length]
    x = x.reshape(batch * length, -1)
    for i in range(config["n_layer"]):
        ln_1, qkv, out, ln_2, up, down = (f"h.{i}.{name}" for name in LAYER)
        x += affine(out, attend(affine(qkv, norm(ln_1, x))))
        x += affine(down, jax.nn.gelu(affine(up, norm(ln_2, x))))
    return norm("ln_f", x) @ params["wte.weight"].T


def loss(config, params, windows):
    """Nats a token, for predicting each token of `windows` but the first."""
    scores, targets = logits(config, params, windows[:, :-1]), windows[:, 1:].reshape(-1)
    return optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean()


def adapters(params, rank):
    """Two thin factors for each attention matrix, whose product starts at zero (LoRA)."""
    rng = np.random.default_rng(0)

    def factors(inputs, outputs):
        down = rng.normal(0, inputs**-0.5, (inputs, rank)).astype("float32")
        return {"down": down, "up": np.zeros((rank, outputs), "float32")}

    return {
        name: factors(*x.shape) for name, x in params.items() if ".attn." in name and x.ndim == 2
    }


def adapted(base, adapters):
    return base | {name: base[name] + x["down"] @ x["up"] for name, x in adapters.items()}


def locate(model):
    """The folder that holds `model`, which is a folder itself or a name on the hub."""
    folder = pathlib.Path(model)
    if not folder.is_dir():
        try:
            paths = [huggingface_hub.hf_hub_download(model, name) for name in FILES]
        except Exception as error:  # the client's errors have no common base
            raise ValueError(
                f"{model} is no folder, and fetching it failed ({type(error).__name__}). Check the "
                f"name and the connection, or give a folder with {', '.join(FILES)}."
            ) from None
        folder = pathlib.Path(paths[0]).parent
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{folder} lacks {', '.join(missing)}. It must hold {', '.join(FILES)}.")
    return folder


def load(folder):
    """The config, float32 parameters and tokenizer. Starts no backend, so it can come first."""

    def read(name, reader):
        try:
            return reader(folder / name)
        except Exception as error:  # three readers, each with its own errors
            raise ValueError(f"Cannot read {folder / name}: {error}. Fetch it again.") from None

    config = read("config.json", lambda path: json.loads(path.read_bytes()))
    for key, wanted in SUPPORTED.items():
        if config.get(key, wanted) != wanted:
            raise ValueError(f"{folder} has {key}={config[key]!r}. Give a GPT-2, with {wanted!r}.")
    tokenizer = read("tokenizer.json", _tokenizer)
    stored = read("model.safetensors", safetensors.numpy.load_file)
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}

    # Picking by name leaves out attention masks and the tied copy of the embedding.
    layers = ["ln_f", *(f"h.{i}.{name}" for i in range(config["n_layer"]) for name in LAYER)]
    names = ["wte.weight", "wpe.weight", *(f"{x}.{y}" for x in layers for y in ("weight", "bias"))]
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"{folder} has no {missing[0]}. Give the weights that its config is for.")
    return config, {name: np.asarray(stored[name], "float32") for name in names}, tokenizer


def _tokenizer(path):
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.truncation = tokenizer.padding = None  # or a stored limit would cut the text short
    return tokenizer.compile()


def save(folder, params, like):
    """Writes what `load` reads, with the config and tokenizer of the folder `like`."""
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_bytes((like / name).read_bytes())
    arrays = {f"transformer.{name}": np.ascontiguousarray(x) for name, x in params.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
