"""A tiny SigLIP with random weights, as ``transformers`` saves one."""

import string

import torch

SIZE = 48


def save_siglip(folder, seed=0):
    """Its tokens are letters. Returns its name as a backbone."""
    import tokenizers
    import transformers

    letters = ["<pad>", "<unk>", *string.ascii_lowercase, *string.digits, " ", "."]
    model = tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [], unk_token="<unk>")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", unk_token="<unk>"
    ).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": SIZE, "width": SIZE}).save_pretrained(folder)

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    text = {"vocab_size": len(letters), "max_position_embeddings": 32, "num_hidden_layers": 1}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    vision = {"image_size": SIZE, "patch_size": 8, "num_hidden_layers": 2}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        config = transformers.SiglipConfig(text_config=sizes | text, vision_config=sizes | vision)
        network = transformers.SiglipModel(config)
        for weight in network.parameters():  # zeros and ones would hide a swap of two of them
            weight += 0.05 * torch.randn_like(weight)
    network.save_pretrained(folder)
    return f"local-dir:{folder}"
