"""SigLIP as ``transformers`` stores it: its image tower as a timm network, and its text tower."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._progress import Track, untracked
from mlic_fast.models._transformers import processor_inputs

_TEXTS_AT_ONCE = 16
_TIMM_NAMES = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "encoder.layers": "blocks",
    "head.layernorm": "attn_pool.norm",
    "head.attention.out_proj": "attn_pool.proj",
    "head.mlp": "attn_pool.mlp",
    "head.probe": "attn_pool.latent",
    "post_layernorm": "norm",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
}


def description(location: str) -> dict[str, Any] | None:
    """The fields of a `Published`, if the model at this Hub name or folder is a SigLIP."""
    with _quiet() as transformers:
        settings, _ = transformers.PretrainedConfig.get_config_dict(location)
        if settings.get("model_type") != "siglip":
            return None
        tower = transformers.SiglipConfig.from_dict(settings).vision_config
        inputs = dict(processor_inputs(location))
    if (tower.hidden_act, tower.layer_norm_eps) != ("gelu_pytorch_tanh", 1e-6):
        raise ValueError("its image tower has other layers than SigLIP's own")
    del inputs["image_size"]
    arguments = {
        "img_size": tower.image_size,
        "patch_size": tower.patch_size,
        "embed_dim": tower.hidden_size,
        "depth": tower.num_hidden_layers,
        "num_heads": tower.num_attention_heads,
        "mlp_ratio": (tower.intermediate_size + 0.5) / tower.hidden_size,  # timm rounds down
        "act_layer": "gelu_tanh",
    }
    return {
        "architecture": "vit_base_patch16_siglip_224",
        "arguments": arguments,
        "inputs": inputs | {"input_size": [3, tower.image_size, tower.image_size]},
        "windows": True,
    }


def image_weights(location: str) -> dict[str, Tensor]:
    """The image tower's, as timm names and joins them."""
    pattern = "|".join(map(re.escape, _TIMM_NAMES))
    tower = _loaded(location).vision_model.state_dict()
    weights = {re.sub(pattern, lambda m: _TIMM_NAMES[m[0]], key): tower[key] for key in tower}
    for key in [key for key in weights if ".self_attn.q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    for kind in ("weight", "bias"):
        joined = weights.pop(f"head.attention.in_proj_{kind}")
        query, rest = joined.tensor_split([len(joined) // 3])
        weights |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": rest}
    return weights | {"pos_embed": weights["pos_embed"][None]}


def text_vectors(location: str, texts: Sequence[str], track: Track = untracked) -> Tensor:
    """Unit vectors [N, D]. SigLIP learned from texts that were all padded to one length."""
    tower = _loaded(location).text_model
    with _quiet() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if 2 * len(tokenizer) < tower.config.vocab_size:  # without its files, it knows no word
        raise ValueError("it lacks the files of its tokenizer")
    length = tower.config.max_position_embeddings
    ids = torch.tensor(
        tokenizer(list(texts), padding="max_length", max_length=length, truncation=True)[
            "input_ids"
        ]
    )
    parts = track(ids.split(_TEXTS_AT_ONCE), "Reading names", math.ceil(len(ids) / _TEXTS_AT_ONCE))
    with torch.no_grad():
        return F.normalize(torch.cat([tower(input_ids=part).pooler_output for part in parts]))


def _loaded(location: str) -> Any:
    with _quiet() as transformers:
        model, found = transformers.SiglipModel.from_pretrained(
            location, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    if lacking := sorted(found["missing_keys"]):  # the library would leave them random
        raise ValueError(f"{location} has no weights for {lacking[0]}")
    return model


@contextmanager
def _quiet() -> Iterator[Any]:
    """The library, with no warnings about its own defaults, and no bar but a download's."""
    import transformers
    from huggingface_hub import utils as hub

    log = transformers.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    shows_downloads = not hub.are_progress_bars_disabled()
    log.set_verbosity_error()
    if had_bars and shows_downloads:
        log.disable_progress_bar()  # this turns off the Hub's too
        hub.enable_progress_bars()
    try:
        yield transformers
    finally:
        log.set_verbosity(level)
        if had_bars and shows_downloads:
            log.enable_progress_bar()
